"""Executes graphs and lowered programs on the CPU, and compares the results.

A *backend* is one way to execute. The *reference* evaluates the untiled graph, `sim` the instructions under
the hardware's rules, and `host` the emitted C++. `diff` holds each kernel, and then the outputs, against the
reference.
"""

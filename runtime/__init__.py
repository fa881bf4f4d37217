"""Executes graphs and lowered programs on the CPU, and compares the results."""

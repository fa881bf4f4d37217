"""The `diff` command: finds the models, checks each, and gathers the results.

A *job* is one model with its options, and each of its input sets gives an *outcome*.
"""

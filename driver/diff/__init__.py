"""The `diff` command. A job is one model with its options, and each of its input sets gives an outcome."""

"""The plan of a vector kernel."""

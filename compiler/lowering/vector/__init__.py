"""Chooses the instructions of a vector kernel."""

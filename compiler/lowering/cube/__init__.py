"""Selects the instructions of a product."""

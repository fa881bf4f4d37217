"""The plan of a cube kernel."""

"""Front ends, each of which builds a graph."""

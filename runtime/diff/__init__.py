"""Compares what kernels computed with a reference, and says where they part."""

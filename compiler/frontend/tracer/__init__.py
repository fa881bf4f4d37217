"""The Python tracer."""

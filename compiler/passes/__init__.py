"""Graph passes. Each returns a new program and leaves its argument alone."""

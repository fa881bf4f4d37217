"""What a kernel computes, tile by tile."""

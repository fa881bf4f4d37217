"""Tile plans: what one kernel computes, over which axes, in tiles of what size."""

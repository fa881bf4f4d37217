"""Cube and vector work in one kernel, handed over tile by tile: through global memory, or on 950 in UB."""

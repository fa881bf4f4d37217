"""Cube and vector work in one kernel, handed over tile by tile through rings in global memory."""

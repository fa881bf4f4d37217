"""Matmul and convolution on the cube cores: description, blocking and instructions."""

from ascforge.compiler.cube.plan import plan_cube

__all__ = ["plan_cube"]

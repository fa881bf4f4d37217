"""Prints lowered programs as AscendC, build folders and reports."""

"""Prints lowered programs as AscendC, build folders and reports.

A *kernel* is one AscendC function, in a *source* file of its own. A *launch* calls a kernel on particular
tensors, and launches of equal code share a source. A *build folder* holds the sources, the packed weights, a
CMake *project* with the C API, and the *manifest*, which lists the launches and each file's digest.
"""

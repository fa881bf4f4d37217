"""Joins the compiler, the emitter and the runtimes, which know nothing of one another.

`load` turns a file or an object into a `Model`: a graph with the options to compile it by. `program` compiles
a graph, `build` gathers a build folder, and `run` launches kernels on a backend. `compile` and `jit` are the
Python entry points, and `commands` holds the bodies of the command line.
"""

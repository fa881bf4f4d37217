"""From a model to lowered kernels. `pipeline` lists the passes in order.

`frontend` builds a graph, `passes` rewrite it down to *primitive* ops, `tiling` gives each of those a *plan*,
`fusion` merges plans into kernels, and `lowering` turns each kernel's tile program into instructions.
"""

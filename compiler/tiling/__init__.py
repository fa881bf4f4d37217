"""Tile partitioning: from some nodes of the graph to a tile program that fits the cores.

`inline` turns vector ops into a loop nest, and `product` describes a matmul or a convolution. A *chain* is
nests and products that feed one another. It becomes a program once it is given a *tiling*: the size of each
stage's pieces, and the cores. `regions` works out which part of each operand a part of a result needs.
`tiles` and `blocking` propose pieces, `halo` finds what overlapping windows share within one, `search` puts
tilings together, and `estimate` ranks them.
A *plan* is one kernel's nodes with the tiling chosen so far, and a *schedule* is a plan for every kernel.
"""

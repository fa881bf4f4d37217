"""Rewrites from graph to graph. Each returns a new graph and leaves its argument alone.

A *product* is a matmul or a convolution, and a *primitive* an op that the tiler takes as it is. A *view* only
says where its elements are read from. Most passes rebuild the graph through `ir.builder.rewrite`, which also
folds constants and drops dead and repeated nodes. `pipeline.py` gives their order.
"""

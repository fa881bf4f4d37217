"""Imports PyTorch models. It is the only package that needs torch, so the driver imports it late.

    module or .pt2 --capture--> ATen graph --importer--> our graph

An *ATen graph* is torch's own fx graph of ATen ops, free of writes. A *converter* builds one ATen op from our
ops. An op without one goes through a *decomposition*: torch code that spells it in simpler ATen ops, which is
torch's own unless `decompositions.py` has one. A tensor is *known* if its value is fixed at compile time.
With gradients, the ATen graph is a trace of the module and of torch's autograd on it.
"""

"""Selects the instructions of a `Dot`.

The summed axis passes through L1 in *chunks* and through L0 in *steps*. `stage` writes those loops, and
`operands` the loads of each kind of operand.
"""

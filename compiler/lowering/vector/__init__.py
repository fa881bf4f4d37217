"""Selects the instructions of a `Map`.

`stage` walks the nest, and `builder` holds the state: the open loops, and the values that lie in UB. A
value's *layout* says which of the tile's two axes it varies along. The other modules each select one family
of calls, but for `halos`, which serves overlapping windows from UB, and `rounds`, which loops over an
op's steps.
"""

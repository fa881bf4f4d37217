"""The second selector for a `Map`, on 950: it keeps chains of ops in vector registers.

`regions` picks the terms that share a vector function, `loops` lays a region over the tile, and `calls`
selects the register calls of one op. `rounds` makes a function of each trip of an op that iterates. `stage`
joins them to the selector in `vector`, which does the copies and whatever has no register form here.
"""

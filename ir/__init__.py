"""The three IRs, each with a printer and a verifier, and what describes them.

A *graph* says what is computed, in ops whose *schemas* are in `ops`. A *tile program* (`tile`) cuts one
kernel's share of it into blocks. A *kernel* is a list of instructions (`isa`), each one AscendC call on one
*pipe* of a core. A *target* describes a chip, and `timing` models how long a kernel takes on it.
"""

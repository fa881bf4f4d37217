"""The instructions. Each is one AscendC call, with its spelling, pipe, legality and meaning.

An operand is a `Window`, which is a typed position in a buffer or a global tensor, or a `Scalar`. A vector
call works in *repeats* of 256 bytes, each of eight *blocks*; the cube works in *fractals* of 512 bytes.
*Junk* is data that no instruction has defined. `spell` prints an instruction, `check` holds it to its static
rules, and `execute` runs it on the tile runtime's `Core`.
"""

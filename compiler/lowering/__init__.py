"""From a tile program to a kernel: a list of instructions for each kind of core, called a *section*.

`program` is the one way in. It overlaps the stages (`pipelining`), gives each block a *channel* to travel by
(`channels`), and has `vector/` and `cube/` select the instructions of each stage. `finish` then completes
each section. Buffers that pass between pipes get *slots*, so that one is filled while another is used, then
addresses, and last the flags that their *dependences* call for. `assemble` does this for a whole schedule.
"""

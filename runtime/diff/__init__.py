"""Decides whether kernels computed their model, and says where they did not.

`check` holds each kernel against its own small graph, within an *interval* for every element (`bounds`).
`outputs` then holds the results against a *witness*: our reference, or another runtime's values. Intervals
grow without limit through a deep model, so there the tolerance comes from *trials*: runs of the model in
which every rounding is exaggerated at random (`trials`).

A *step* is an op whose result jumps, such as a rounding or a comparison, and a *tie* is an element so near
the jump that either side is right. To keep a tie from spreading, the reference *restarts* from values that
were really computed (`restart`). A large tensor is checked in *slabs*, parts that share no work (`slabs`).
"""

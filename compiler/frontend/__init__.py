"""Front ends, each of which builds a graph: `onnx` and `torch` import a model, and `tracer` runs a function.

A *converter* builds the graph ops for one op of a model's format. What several front ends build alike, such
as attention, a scatter or a resize, is in the modules beside them. So is what they need to know of sizes:
`free_axes` binds those that the launch gives, and `data_lengths` those that only the data decides.
"""

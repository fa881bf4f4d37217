"""The Python front end: runs a function on symbolic tensors and records its ops in a graph.

`open_python` gives a file's `Function`, whose `trace_declared` or `trace_example` gives a `Traced`. Its
`graph` has the parameters as inputs, ready to be differentiated, and its `weights` are the values to bind
them to afterwards.
"""

from ascforge.compiler.frontend.tracer import elementwise, indexing, linear, reductions, training  # noqa: F401
from ascforge.compiler.frontend.tracer.function import Function
from ascforge.compiler.frontend.tracer.model_file import open_python
from ascforge.compiler.frontend.tracer.tracing import Traced

__all__ = ["Function", "Traced", "open_python"]

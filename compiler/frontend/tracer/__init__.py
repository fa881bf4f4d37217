"""The Python front end: runs a function on symbolic tensors and records its ops in a graph.

`open_python` gives a file's `Function`, whose `trace_declared` or `trace_example` gives a `Traced`. Its
`graph` has the parameters as inputs, ready to be differentiated, and its `weights` are the values to bind
them to afterwards. The package chooses no tiles and runs no kernels.

A user's `Tensor` can be written to and a graph's node cannot, so a tensor holds a `Storage`: the nodes that
were written over one another. The terms:

block       A box of a tensor, which `view` or a slice reads and `assemble` writes.
tail        A block that overhangs its tensor. Ops see only its *valid* elements.
trip        One iteration of a `loop`.
to roll     To record a loop's body once, on a symbolic index, and vectorise it over all trips (loops.py).
nest        Loops that do not roll, but become one `loop` op together (nest.py, carrying.py).
footprint   What a block covers in all the trips together (body.py).
to cut      To divide a loop's range into parts that roll separately, as at a branch on the index.
to retrace  To start the function again after a loop was cut or found not to roll (iteration.py), or once an
            integer argument that steers it has been made a constant.
snapshot    The Python state that some code can reach, to compare or to put back (snapshot.py).
probe       A value that the user's code asks to see, which becomes a further output (probes.py).

A loop is rolled if it can be, since its ops then tile and fuse like any others. Failing that it is tried as a
nest, which can carry values and read tables but is a kernel of its own. The last resort is to unroll it.
A rolled loop with a fixed count holds its index for every trip, so it is exact and can be cut. One whose
count is a run-time size holds a formula (free_loops.py).
"""

from ascforge.compiler.frontend.tracer import indexing, linear, names, reductions, training  # noqa: F401
from ascforge.compiler.frontend.tracer.function import Function
from ascforge.compiler.frontend.tracer.model_file import open_python
from ascforge.compiler.frontend.tracer.tracing import Traced, TraceRequest

__all__ = ["Function", "TraceRequest", "Traced", "open_python"]

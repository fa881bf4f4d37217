"""Holds the PyTorch importer against eager PyTorch, over the f32 samples of torch's own OpInfo database.

    python benchmarks/torch_ops.py [--samples N] [--grad] [--backend sim] [--share 0.1] [--only NAME,...]

The samples of an op become one module, whose inputs are their tensors, and take the way that `compile` takes.
Unless all are right, each is then tried alone.
It needs torch and expecttest. The exit status is 1 if a sample is wrong or crashes.
"""

import argparse
import contextlib
import random
import re
import sys
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ascforge import AscforgeError, Program
from ascforge.compiler.frontend.tracer.dtypes import as_array
from ascforge.driver.backends import check_memory
from ascforge.driver.load import load_model
from ascforge.driver.options import Options
from ascforge.driver.program import lower
from ascforge.ir.lengths import padded, trimmed
from ascforge.runtime.reference import run_graph

RTOL, ATOL = 1e-3, 1e-4
"""For each element. torch's own tests of its decompositions in f32 allow as much for many ops."""

LEFT_OUT = {
    "linalg": r"linalg\..*|cholesky.*|lu(_solve|_unpack)?|qr|svd|(svd|pca)_lowrank|geqrf|ormqr|pinverse"
    r"|triangular_solve|logdet|matrix_exp",
    "fft": r"fft\..*",
    "special": r"special\..*",
    "sparse": r"sparse\..*|to_sparse",
    "random": r"bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal.*|rand.*|uniform"
    r"|nn\.functional\.(.*dropout.*|rrelu|fractional_max_pool.d)",
    "undefined values": r"(new_)?empty.*|resize_|resize_as_",
}
"""The older names of linalg's solvers and factorisations count as linalg."""


@dataclass(frozen=True)
class Verdict:
    op: str
    sample: int
    outcome: str
    """right, wrong, refused or crashed."""
    detail: str
    weight: float
    """How many of the op's samples it stands for."""


class Case:
    """One sample and eager PyTorch's answer. Making it raises if there is none."""

    def __init__(self, op, sample, grad):
        leaves, self.tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.function, self.others = op.op, [None if torch.is_tensor(x) else [x] for x in leaves]
        self.tensors = [x.detach() for x in leaves if torch.is_tensor(x)]
        given = [x.clone().requires_grad_(grad and x.is_floating_point()) for x in self.tensors]
        self.results, self.seeds, self.gradients = self(x.clone() for x in given), [], []
        if grad:
            floats = [y for y in self.results if y.is_floating_point()]
            self.seeds = [torch.randn(y.shape, dtype=y.dtype) for y in floats]
            total = sum((y * seed).sum() for y, seed in zip(floats, self.seeds, strict=True))
            sources = [x for x in given if x.requires_grad]
            self.gradients = torch.autograd.grad(total, sources, materialize_grads=True)

    def __call__(self, tensors):
        first, args, kwargs = self.tree.unflatten([next(tensors) if x is None else x[0] for x in self.others])
        results = pytree.tree_leaves(self.function(first, *args, **kwargs))
        results = [x if torch.is_tensor(x) else torch.scalar_tensor(x) for x in results if x is not None]
        # Copies, since results that are one tensor would be one output.
        return [torch.view_as_real(x).clone() if x.is_complex() else x.clone() for x in results]


class Cases(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, *tensors):
        given = iter(tensors)
        return [case(given) for case in self.cases]


def full_name(op):
    return f"{op.name}.{op.variant_test_name}" if op.variant_test_name else op.name


def studied_ops():
    from torch.testing._internal.common_methods_invocations import op_db

    left_out = re.compile("|".join(LEFT_OUT.values()))
    return [
        op for op in op_db if torch.float32 in op.supported_dtypes("cpu") and not left_out.fullmatch(op.name)
    ]


def _has_dropout(op, sample):
    """Such attention is a random op too."""
    if op.name.endswith("multi_head_attention_forward"):
        return sample.kwargs.get("training", True) and sample.args[9] > 0
    return sample.kwargs.get("dropout_p", 0) > 0


def judge(cases, grad, backend):
    """The outcome, and what went wrong."""

    def each(field):
        return [x for case in cases for x in getattr(case, field)]

    try:
        model = load_model(Cases(cases), Options(grad=grad), example_inputs=each("tensors"))
        check_memory(graph := model.graph)
        inputs = dict(zip(graph.inputs, map(as_array, each("tensors") + each("seeds")), strict=True))
        seeds = {name.removeprefix("grad_"): x for name, x in inputs.items() if name.startswith("grad_")}
        inputs |= {f"grad_{name}": x for name, x in padded(graph, seeds).items() if name in seeds}
        if backend == "reference":
            outputs = trimmed(graph, run_graph(graph, inputs))
        else:
            outputs = Program(lower(graph, model.options).program).run(inputs, backend)
        own = [x for name, x in outputs.items() if name not in model.state.inputs]
        problem = _departure(own, each("results") + each("gradients"))
        return "wrong" if problem else "right", problem
    except AscforgeError as error:
        return "refused", str(error)
    except Exception:
        return "crashed", traceback.format_exc(-2)


def _departure(ours, theirs):
    if len(ours) != len(theirs):
        return f"{len(ours)} outputs, not {len(theirs)}"
    for number, (actual, tensor) in enumerate(zip(ours, theirs, strict=True)):
        if (actual.shape, f"torch.{actual.dtype}") != (tuple(tensor.shape), str(tensor.dtype)):
            return f"output {number} is {actual.dtype} {actual.shape}, not {tensor.dtype} {tensor.shape}"
        wanted, actual = tensor.detach().to_dense().double().numpy(), actual.astype(np.float64)
        tolerances = (RTOL, ATOL) if tensor.is_floating_point() else (0, 0)
        wrong = ~np.isclose(actual, wanted, *tolerances, equal_nan=True)
        if wrong.any():
            return f"output {number}: {wrong.sum()} differ, as {actual[wrong][0]} for {wanted[wrong][0]}"
    return ""


def study(op, count, seed=0, grad=False, backend="reference"):
    """The verdicts on at most `count` samples of an op."""
    torch.manual_seed(seed)
    samples = [
        pair for pair in enumerate(op.sample_inputs("cpu", torch.float32)) if not _has_dropout(op, pair[1])
    ]
    drawn = random.Random(f"{seed} {full_name(op)}").sample(samples, min(count, len(samples)))
    cases = {}
    for index, sample in sorted(drawn):
        with contextlib.suppress(Exception):
            cases[index] = Case(op, sample, grad)
    together = len(cases) > 1 and judge(list(cases.values()), grad, backend)[0] == "right"
    for index, case in cases.items():
        outcome, detail = ("right", "") if together else judge([case], grad, backend)
        yield Verdict(full_name(op), index, outcome, detail, len(samples) / len(drawn))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--samples", type=int, default=3, help="at most this many of each op")
    parser.add_argument("--share", type=float, default=1, help="of the ops")
    parser.add_argument("--only", help="these ops, with commas between")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--grad", action="store_true")
    parser.add_argument("--backend", default="reference", choices=["reference", "sim", "host"])
    args = parser.parse_args()
    ops = [op for op in studied_ops() if not args.only or full_name(op) in args.only.split(",")]
    ops = sorted(random.Random(args.seed).sample(ops, round(args.share * len(ops))), key=full_name)
    warnings.simplefilter("ignore")
    counts, weights = Counter(), Counter()
    for op in ops:
        for verdict in study(op, args.samples, args.seed, args.grad, args.backend):
            counts[verdict.outcome] += 1
            weights[verdict.outcome] += verdict.weight
            if verdict.outcome != "right":
                print(f"{verdict.outcome} {verdict.op} #{verdict.sample}: {verdict.detail}", flush=True)
    print(f"{counts.total()} samples of {len(ops)} ops, which stand for {weights.total():.0f}")
    for outcome, count in counts.most_common():
        shares = (
            f"{count / counts.total():.1%} of those drawn, {weights[outcome] / weights.total():.1%} of all"
        )
        print(f"{outcome}: {count}, {shares}")
    return int(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())

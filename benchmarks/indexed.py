"""Modelled times of scatter, sort, scan and gather, as the table in docs/indexed.md.

python benchmarks/indexed.py
"""

import onnx

import ascforge as af

HEADER = '<ir_version: 9, opset_import: ["" : 18]>'
ROWS = "float[65536,64] x, int64[65536,1] i, float[65536,64] u"
WIDE_ROWS = "float16[4096,4096] x, int64[4096,1] i, float16[4096,4096] u"
ROUTES = "float[16384,64] x, int64[16384,8] i, float[16384,8] u"
SQUARE = "float[2048,2048] x, int64[2048,2048] i"
CASES = {
    "The top 1,000 of 4800x1024, with positions": ("float[4800,1024] x", 1000, "y, z = TopK(x, n)"),
    "A full sort of 49,152, with positions": ("float[49152] x", 49152, "y, z = TopK<largest = 0>(x, n)"),
    "The top 50 of 32,000, with positions": ("float[32000] x", 50, "y, z = TopK(x, n)"),
    "Adding 65,536 rows of 64 into as many": (ROWS, 0, 'y = ScatterND<reduction = "add">(x, i, u)'),
    "Setting the same": (ROWS, 0, "y = ScatterND(x, i, u)"),
    "Adding 4,096 rows of 4,096 f16 into as many": (
        WIDE_ROWS,
        0,
        'y = ScatterND<reduction = "add">(x, i, u)',
    ),
    "ScatterElements of 2048x2048, down columns": (
        f"{SQUARE}, float[2048,2048] u",
        0,
        "y = ScatterElements(x, i, u)",
    ),
    "ScatterElements of 8 into each of 16,384 rows of 64": (
        ROUTES,
        0,
        "y = ScatterElements<axis = 1>(x, i, u)",
    ),
    "GatherElements of 2048x2048, along rows": (SQUARE, 0, "y = GatherElements<axis = 1>(x, i)"),
    "GatherElements down its columns": (SQUARE, 0, "y = GatherElements<axis = 0>(x, i)"),
    "CumSum of 512x4096, along rows": ("float[512,4096] x", 1, "y = CumSum(x, n)"),
    "CumSum down its columns": ("float[512,4096] x", 0, "y = CumSum(x, n)"),
    "NonZero of 8,400": ("float[8400] x", 0, "y = NonZero(x)"),
    "NonMaxSuppression of 8,400 boxes in 80 classes, 100 of each, at worst": (
        "float[1,8400,4] x, float[1,80,8400] s, float iou, float least",
        100,
        "y = NonMaxSuppression(x, s, n, iou, least)",
    ),
}


def main():
    print("| Work | Kernels on A2 | Modelled us | Kernels on 950 | Modelled us |\n|---|--:|--:|--:|--:|")
    for title, (inputs, number, body) in CASES.items():
        values = inputs.partition("[")[0]
        outputs = f"{values}[] y, int64[] z" if "z =" in body else f"{values}[] y"
        text = f"{HEADER} m ({inputs}) => ({outputs}) <int64[1] n = {{{number}}}> {{{body}}}"
        programs = (af.compile(onnx.parser.parse_model(text), target=target) for target in ("a2", "950pr"))
        cells = (f"{len(x.kernels)} | {sum(k.estimated_us for k in x.kernels):,.0f}" for x in programs)
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

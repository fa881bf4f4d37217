"""The tables behind the C API: its inputs, outputs, state and run-time sizes, as values for the templates."""

from collections.abc import Iterable, Iterator

from ascforge.codegen.contents import BuildContents
from ascforge.codegen.cpp_text import wrap
from ascforge.codegen.formulas import formula
from ascforge.ir.dtypes import DType, Shape
from ascforge.ir.input_sizes import size_sources
from ascforge.ir.lengths import output_lengths
from ascforge.ir.program import GlobalTensor, Role
from ascforge.ir.sizes import bind, upper

_TORCH_TYPES = {
    DType.F32: "Float",
    DType.F16: "Half",
    DType.BF16: "BFloat16",
    DType.I64: "Long",
    DType.I32: "Int",
    DType.I16: "Short",
    DType.I8: "Char",
    DType.U32: "UInt32",
    DType.U16: "UInt16",
    DType.U8: "Byte",
    DType.BOOL: "Bool",
}


def listed_tensors(build: BuildContents) -> dict[str, list[GlobalTensor]]:
    """By the array that holds their pointers."""
    program = build.largest
    kept = {tensor.label for state in build.state for tensor in (state.input, state.output)}
    hidden = kept & {*build.buffers, *build.hidden_outputs}
    return {
        "inputs": [x for x in program.with_role(Role.INPUT) if x.label not in hidden],
        "outputs": [x for x in program.with_role(Role.OUTPUT) if x.label not in hidden],
        "state": [state.input for state in build.state],
    }


def describe_tables(build: BuildContents) -> dict[str, object]:
    """The tensors' shapes lie end to end in one array of extents."""
    listed, variants = listed_tensors(build), build.variants
    slots = {tensor.name: slot for slot, tensor in enumerate(listed["state"])}
    extents: list[int] = []
    tables: dict[str, list[dict[str, object]]] = {array: [] for array in listed}
    for array, tensors in listed.items():
        for index, tensor in enumerate(tensors):
            place = {"index": index, "first": len(extents), "state": slots.get(tensor.home, -1)}
            tables[array].append({**_describe(tensor), **place})
            extents += _shape(tensor, build)
    outputs = [tensor.label for tensor in listed["outputs"]]
    return {
        **tables,
        "initial": [state.initial.offset if state.initial else -1 for state in build.state],
        "upper_extents": _initialiser(map(str, bind(extents, variants.upper_ends))),
        "extents": _initialiser(map(formula, extents)),
        "sizes": [
            {"id": size.identifier, "name": _string_literal(name), "ends": (size.low, size.high)}
            for name, size in variants.dims.items()
        ],
        "size_readings": list(_size_readings(build)),
        "lengths": [
            {"output": outputs.index(name), "axis": axis, "holder": outputs.index(length)}
            for (name, axis), length in output_lengths(variants.model).items()
        ],
    }


def _size_readings(build: BuildContents) -> Iterator[str]:
    """Statements that work the sizes out from the caller's tensors. State may be missing, so it goes last."""
    listed = listed_tensors(build)
    state = listed["state"]
    tensors = [*(tensor for tensor in listed["inputs"] if tensor not in state), *state]
    by_label = {tensor.label: tensor for tensor in tensors}
    for source in size_sources({label: _shape(tensor, build) for label, tensor in by_label.items()}):
        tensor = by_label[source.input]
        for array in (array for array in ("inputs", "state") if tensor in listed[array]):
            given = f"{array}[{listed[array].index(tensor)}]"
            value = f"{given}.shape[{source.axis}]"
            value = f"({value} - ({formula(source.rest)}))" if source.rest else value
            value = value if source.factor == 1 else f"{value} / {source.factor}"
            guard = f"if ({array} && {given}.dtype) " if tensor in state else ""
            yield f"{guard}{source.size.identifier} = {value};"


def _shape(tensor: GlobalTensor, build: BuildContents) -> Shape:
    """Over the whole range, which a variant's own tensors do not cover."""
    model = build.variants.model
    return (model.inputs if tensor.role is Role.INPUT else model.outputs)[tensor.label].shape


def _initialiser(items: Iterable[str]) -> str:
    """It ends in a spare 0, since an array cannot be empty."""
    return "\n".join(wrap(", ".join((*items, "0")), 1))


def _describe(tensor: GlobalTensor) -> dict[str, object]:
    dtype = tensor.type.dtype
    return {
        "name": _string_literal(tensor.label),
        "dtype": "<V2" if dtype is DType.BF16 else dtype.numpy.newbyteorder("<").str,
        "torch_type": f"at::k{_TORCH_TYPES[dtype]}",
        "rank": tensor.type.rank,
        "nbytes": upper(tensor.type.nbytes),
    }


def _string_literal(text: str) -> str:
    """Octal escapes end after three digits, whatever follows. `?` could start a trigraph."""
    characters = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="backslashreplace")
    )
    return f'"{"".join(characters)}"'

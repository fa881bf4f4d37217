import numpy as np
import pytest
from graph_tools import graph_of

from ascforge.ir.dtypes import GRAPH_DTYPES, DType, TensorType
from ascforge.ir.errors import AscforgeError
from ascforge.runtime.diff.random_inputs import KINDS, draw_inputs

INTS, FLOATS = TensorType(DType.I64, (400,)), TensorType(DType.F32, (400,))


def drawn(function, type, kind="normal"):
    return draw_inputs(graph_of(function, x=type), 0, kind)["x"]


def fetch(rows, indices):
    return indices.builder.const(np.arange(rows, dtype=np.float32)).op("gather", indices, axis=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
def test_every_kind_gives_the_declared_types_and_repeats(kind, shape):
    types = {dtype.short: TensorType(dtype, shape) for dtype in GRAPH_DTYPES}
    graph = graph_of(lambda *values: values, **types)
    first, second = draw_inputs(graph, 3, kind), draw_inputs(graph, 3, kind)
    for name, type in types.items():
        assert (first[name].dtype, first[name].shape) == (type.dtype.numpy, shape)
        assert first[name].tobytes() == second[name].tobytes()


def test_indices_cover_the_shortest_axis_that_they_index():
    assert set(drawn(lambda x: (fetch(9, x), fetch(5, x.reshape((20, 20)))), INTS)) == set(range(5))


def test_one_hot_indices_cover_their_classes():
    def one_hot(x):
        x = x.reshape((400, 1))
        return (x < 0).select(x + 6, x).op("equal", x.builder.const(np.arange(6)))

    assert set(drawn(one_hot, INTS)) == set(range(6))


def test_computed_indices_stay_in_range():
    assert set(drawn(lambda x: fetch(9, x * 4), INTS)) == {0, 1}
    assert set(drawn(lambda x: fetch(3, x * 4), INTS)) == {0}


@pytest.mark.parametrize(
    ("function", "type"),
    [
        (lambda x: 1 - x.reshape((1, 400)).cast(DType.F32), INTS),
        (lambda x: x.cast(DType.BOOL), INTS),
        (lambda x: x.op("equal", 0), INTS),
        (lambda x: (1 - x) * -1e4, FLOATS),
    ],
)
def test_masks_hold_zeros_and_ones(function, type):
    assert set(drawn(function, type, "nan")) == {0, 1}


@pytest.mark.parametrize("dtype", [DType.I64, DType.F16])
def test_a_mask_keeps_the_first_position_of_each_sequence(dtype):
    mask = drawn(lambda x: (1 - x.cast(DType.F16)) * -1e4, TensorType(dtype, (40, 3)))
    assert set(mask[:, 0]) == {1}
    assert set(mask[:, 1]) == {0, 1}


def test_ids_that_are_compared_with_padding_still_cover_their_table():
    assert set(drawn(lambda x: (fetch(9, x), x.op("not_equal", 0)), INTS)) == set(range(9))


@pytest.mark.parametrize("kind", KINDS)
def test_integer_divisors_are_never_zero(kind):
    assert drawn(lambda x: 7 / x, INTS, kind).all()


@pytest.mark.parametrize("function", [lambda x: x.op("log"), lambda x: (x + 1e-5).op("sqrt")])
def test_logs_and_roots_get_positive_numbers(function):
    assert drawn(function, FLOATS).min() > 0


def test_each_kind_holds_its_special_values():
    values = {kind: drawn(lambda x: 1 - x, FLOATS, kind) for kind in KINDS}
    assert values["normal"].min() < -1 < 1 < values["normal"].max()
    assert not values["zeros"].any()
    assert set(np.signbit(values["signed-zeros"][values["signed-zeros"] == 0])) == {False, True}
    assert {np.finfo(np.float32).min, np.finfo(np.float32).smallest_subnormal} < set(values["extremes"])
    assert {np.inf, -np.inf} < set(values["infinities"])
    assert np.isnan(values["nan"][-1])


def test_an_unknown_kind_lists_the_known():
    with pytest.raises(AscforgeError, match="use one of normal, zeros"):
        drawn(lambda x: x, FLOATS, "big")


def test_a_divisor_that_is_also_an_index_into_one_element():
    at = TensorType(DType.I32, (5,))
    graph = graph_of(lambda x, at: x.op("gather", at, axis=0) / at, x=TensorType(DType.I32, (1,)), at=at)
    assert draw_inputs(graph, 0)["at"].tolist() == [-1] * 5

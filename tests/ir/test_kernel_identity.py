"""Which launches may share their code."""

import pytest

import ascforge as af

X = af.Tensor([4, 64], af.DT_FP32)


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        (lambda x, y: x * 2.0, lambda x, y: y * 2.0, True),
        (lambda x, y: x - y, lambda x, y: y - x, True),
        (lambda x, y: x * float("nan"), lambda x, y: y * float("nan"), True),
        (lambda x, y: x * 2.0, lambda x, y: y * 3.0, False),
        (lambda x, y: af.maximum(x, 0.0), lambda x, y: af.maximum(y, -0.0), False),
        (lambda x, y: af.exp(x), lambda x, y: af.log(y), False),
        (lambda x, y: af.exp(x[:2]), lambda x, y: af.exp(y[2:]), False),
    ],
)
def test_only_names_and_comments_may_differ(first, second, shared):
    def model(x: X, y: X):
        return first(x, y), second(x, y)

    one, other = af.compile(model, fuse=False).kernels
    assert (one.source == other.source) == shared

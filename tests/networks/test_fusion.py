"""What fusion must achieve on the six image networks."""

from statistics import geometric_mean

import pytest
from suite.models import IMAGE_NETWORKS, network

import ascforge as af


@pytest.fixture(scope="module")
def workloads(shared):
    return [network(shared / "models", name) for name in IMAGE_NETWORKS]


@pytest.fixture(scope="module")
def fused(workloads, compiled_once):
    return [compiled_once(workload, "a2") for workload in workloads]


def modelled_us(program):
    return sum(kernel.estimated_us for kernel in program.kernels)


def test_they_take_at_most_75_kernels(fused):
    assert sum(len(program.kernels) for program in fused) <= 75


def test_no_prelu_has_a_kernel_to_itself(fused):
    for program in fused:
        with_prelu = [kernel for kernel in program.kernels if "PRelu" in kernel.ops]
        assert with_prelu
        assert [kernel.name for kernel in with_prelu if set(kernel.ops) == {"PRelu"}] == []


def test_modelled_time_falls_by_a_factor_of_one_and_a_half(workloads, fused):
    unfused = [af.compile(workload.path, "a2", dims=workload.dims, fuse=False) for workload in workloads]
    gains = [modelled_us(slow) / modelled_us(fast) for slow, fast in zip(unfused, fused, strict=True)]
    assert geometric_mean(gains) >= 1.5

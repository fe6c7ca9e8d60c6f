import itertools
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantship.core.units import GIB
from quantship.formats.tuning.knapsack import solve
from quantship.formats.tuning.sensitivity import Matrix, plan_memory
from quantship.source.safetensors_file import Tensor

OPTIONS = st.tuples(st.integers(0, 1000), st.integers(1, 100), st.integers(1, 100))


def totals(groups, choice):
    return [
        sum(column) for column in zip(*(group[each] for group, each in zip(groups, choice, strict=True)), strict=True)
    ]


@given(
    groups=st.lists(st.lists(OPTIONS, min_size=1, max_size=3), min_size=1, max_size=5),
    limits=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    unit=st.sampled_from([1, 10**9 + 7]),
)
def test_the_solver_matches_brute_force(groups, limits, unit):
    groups = [[(cost * 1e-7, size * unit, time) for cost, size, time in group] for group in groups]
    limits = (limits[0] * unit, limits[1])
    everything = (totals(groups, choice) for choice in itertools.product(*(range(len(group)) for group in groups)))
    best = min((cost for cost, size, time in everything if size <= limits[0] and time <= limits[1]), default=None)
    choice = solve(groups, limits)
    if best is None:
        assert choice is None
    else:
        cost, size, time = totals(groups, choice)
        assert (cost, size <= limits[0], time <= limits[1]) == (pytest.approx(best, rel=2e-3), True, True)


def test_a_limit_is_never_exceeded_by_even_one_byte():
    groups = [[(1, 0), (0, 10**10 + 1)], [(1, 0), (0, 10**10)], [(0.1, 0), (0, 1000)]]
    assert totals(groups, solve(groups, [2 * 10**10]))[0] == pytest.approx(1)


def make_model(width, inner, layers, experts=1):
    def make(name, layer, rows, columns, count=1):
        return Matrix(name, layer, [Tensor(Path(), 0, "BF16", (rows, columns))] * count)

    mlp = {"up": (inner, width, experts), "gate": (inner, width, experts), "down": (width, inner, experts)}
    shapes = (dict.fromkeys("qkvo", (width, width)) | mlp).items()
    inside = [make(f"{index}.{name}", index, *shape) for index in range(layers) for name, shape in shapes]
    return [make("embedding", None, 128256, width), *inside]


def test_a_mixture_of_experts_needs_memory_for_one_layer_and_by_default_gets_it():
    qwen_30b, qwen_235b = make_model(2048, 768, 48, 128), make_model(4096, 1536, 94, 128)
    assert plan_memory(qwen_30b, 512, None) == plan_memory(qwen_30b[:8], 512, None)
    assert plan_memory(qwen_30b, 512, None).needs_bytes < 8 * GIB < plan_memory(qwen_235b, 512, 8 * GIB).needs_bytes
    large = plan_memory(qwen_235b, 512, None)
    assert (large.block, large.needs_bytes < 20 * GIB) == (1024, True)
    assert large.cache_bytes == 4 * sum(matrix.weights for matrix in qwen_235b if matrix.layer == 0)


def test_hessian_blocks_shrink_with_layer_width_and_ignore_the_layer_count():
    small, large, deep = (
        plan_memory(make_model(*sizes), 512, 6 * GIB)
        for sizes in ((2048, 8192, 24), (16384, 53248, 2), (16384, 53248, 126))
    )
    assert (small.block, large.block < small.block, deep) == (4096, True, large)
    assert max(cut.needs_bytes + cut.cache_bytes for cut in (small, large)) <= 6 * GIB

"""Symbols reproduce Python's arithmetic wherever their guards pass, and symbolic views follow PyTorch's."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tileweld.kernels.common.views import try_view
from tileweld.planning.symbolic import SizeTrace, get_minimum
from tileweld.planning.symbolic_view import SymbolicView
from tileweld.sizes import cdiv, get_alignment, get_width_bucket, next_power_of_two

_FUNCTIONS = {
    "arithmetic": lambda a, b: (cdiv(a, 16) * b + 0, 100 - a % 7, a * 1 // 1 - 0, a * 0, a % 1, 3 * -a, a / 8, 1.5 * b),
    "buckets": lambda a, b: (next_power_of_two(a), get_width_bucket(b), (a - b).bit_length()),
    "branches": lambda a, b: (a if a > b else 2 * b, a if a != 17 and a * 0.5 <= 20 else b, a < math.inf),
    "alignment": lambda a, b: (get_alignment(a, b), a - a % 8),
    "minimum": lambda a, b: (get_minimum(a, b), torch.sym_min(a, 9), torch.sym_max(9, b), min(a, 30)),
    "guarded_division": lambda a, b: (b // (a - 5) if a - 5 else 0,),
    "specialization": lambda a, b: (len(range(cdiv(a, 16))), int(f"{b // 8}"), float(a // 32)),
}


def _trace_function(function, *hints):
    trace, namespace = SizeTrace(), {}
    results = function(*map(trace.add_parameter, hints))
    exec(trace.format_function("evaluate", [f"return {results!r}"]), namespace)
    return namespace["evaluate"]


@pytest.mark.parametrize("function", _FUNCTIONS.values(), ids=_FUNCTIONS)
@pytest.mark.parametrize("hints", [(1, 1), (5, 40), (17, 16), (48, 24)])
def test_trace_is_exact_wherever_its_guards_pass(function, hints):
    evaluate = _trace_function(function, *hints)
    assert evaluate(*hints) == function(*hints)
    assert all(evaluate(a, b) in (None, function(a, b)) for a in range(1, 70) for b in range(1, 70))


def test_bucket_is_guarded_by_its_range():
    evaluate = _trace_function(lambda size: (next_power_of_two(size), get_minimum(size, 400)), 300)
    assert [size for size in range(1, 1000) if evaluate(size)] == list(range(257, 513))


def test_symbol_is_not_hashable():
    with pytest.raises(TypeError):
        hash(SizeTrace().add_parameter(3))


@pytest.mark.parametrize("shape", [(1,), (3,), (1, 2)])
def test_expanded_scalar_has_the_strides_of_pytorch(shape):
    assert SymbolicView.allocate((), torch.int64).expand(shape).stride() == torch.empty(()).expand(shape).stride()


def _describe_view(view):
    if view is None:
        return None
    strides = [stride for size, stride in zip(view.shape, view.stride(), strict=True) if size > 1]
    return tuple(view.shape), strides, view.storage_offset(), view.is_contiguous(), view.nbytes


def _draw_operation(draw, shape):
    ndim = len(shape)
    dim = draw(st.integers(0, ndim - 1))
    order, start = draw(st.permutations(range(ndim))), draw(st.integers(0, shape[dim] - 1))
    stop, new_sizes = start + draw(st.integers(1, 4)), draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), max_size=2))
    operations = [
        lambda view: view.permute(order),
        lambda view: view.movedim(dim, -1),
        lambda view: view.squeeze([dim]),
        lambda view: view[(slice(None),) * dim + (slice(start, stop),)],
        lambda view: view[(slice(None),) * dim + (start, None)],
        lambda view: view[..., None, :1],
        lambda view: view.expand(2, *(3 if size == 1 else -1 for size in shape)),
        lambda view: try_view(view, (*new_sizes, -1)),
        lambda view: try_view(view, (math.prod(shape[:dim]), 1, *shape[dim:])),
    ]
    return draw(st.sampled_from(operations))


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4), st.data())
def test_views_match_pytorch(shape, data):
    expected, actual = torch.empty(shape, device="meta"), SymbolicView.allocate(shape, torch.float32)
    for _ in range(4):
        if expected is None or not expected.ndim:
            return
        apply_operation = _draw_operation(data.draw, expected.shape)
        expected, actual = apply_operation(expected), apply_operation(actual)
        assert _describe_view(actual) == _describe_view(expected)

"""A plan that is shared between shapes serves only the calls for which it is valid."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import tileweld as tw
from tests.cases import CASES_BY_NAME, DEVICE
from tests.checks import assert_identical, assert_within_contract, evaluate, make_grad_outputs, make_random, to_float64
from tileweld.autotune import search
from tileweld.dispatch import bucket_planner
from tileweld.planning import plan_cache
from tileweld.planning.symbolic_view import SymbolicView
from tileweld.runtime import launcher


def _forbid_planning():
    return mock.patch.object(search, "make_plan", side_effect=AssertionError("the call was planned"))


def _check_accuracy(function, reference, tensors, grad_indices=None):
    """Unlike `assert_accurate`, this does not record calls, which would plan each one exactly."""
    grads = make_grad_outputs(reference, tensors)
    assert_within_contract(
        evaluate(function, tensors, grads, grad_indices),
        evaluate(reference, tensors, grads, grad_indices),
        evaluate(reference, to_float64(tensors), grads, grad_indices),
    )


def _check_linear(row_count, grad_indices=None, function=tw.linear, reference=F.linear, dtype=torch.bfloat16):
    tensors = [make_random(row_count, 32, dtype=dtype), make_random(48, 32, dtype=dtype) / 4]
    _check_accuracy(function, reference, tensors, grad_indices)


@pytest.mark.parametrize("grad_indices", [None, [0], [1]], ids=["all", "unsaved_input", "unsaved_weight"])
def test_new_row_count_is_not_planned(grad_indices):
    for row_count in (17, 19):
        _check_linear(row_count, grad_indices)
    with _forbid_planning():
        for row_count in (31, 21, 21, 21):
            _check_linear(row_count, grad_indices)


def test_new_row_count_is_not_planned_under_autocast():
    function, reference = (torch.autocast(DEVICE, torch.bfloat16)(linear) for linear in (tw.linear, F.linear))
    for row_count in (17, 19):
        _check_linear(row_count, None, function, reference, torch.float32)
    with _forbid_planning():
        _check_linear(23, None, function, reference, torch.float32)


def test_fixed_shape_is_not_traced():
    with mock.patch.object(bucket_planner, "_trace_plan") as trace_plan:
        for _ in range(3):
            _check_linear(17)
    trace_plan.assert_not_called()


def test_backward_of_each_pending_call_uses_its_own_shape():
    case = CASES_BY_NAME["linears"]

    def compute_second_output(*tensors):  # the other outputs get no gradient
        return case.function(*tensors)[1]

    all_tensors = [[tensor.requires_grad_() for tensor in case.make_inputs(m=length)] for length in (17, 19, 21, 23)]
    outputs = [compute_second_output(*tensors) for tensors in all_tensors]
    for tensors, output in zip(all_tensors, outputs, strict=True):
        (actual,) = torch.autograd.grad(output.sum(), tensors[0])
        (expected,) = torch.autograd.grad(case.reference(*tensors)[1].sum(), tensors[0])
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_second_derivative_uses_the_shape_of_its_call():
    weight = make_random(48, 32, dtype=torch.float32)
    for row_count in (17, 19, 21):
        x = make_random(row_count, 32, dtype=torch.float32).requires_grad_()
        (actual,) = torch.autograd.grad(tw.linear(x, weight).sum(), x, create_graph=True)
        torch.testing.assert_close(actual, weight.sum(0).expand(row_count, 32))


def test_shared_plan_rejects_mismatched_shapes():
    for row_count in (17, 19):
        tw.gated_activation(make_random(row_count, 32), make_random(row_count, 32))
    with pytest.raises(RuntimeError, match="up has shape"):
        tw.gated_activation(make_random(21, 32), make_random(19, 32))


def test_shared_plan_does_not_serve_other_strides_or_an_empty_input():
    for row_count in (17, 19):
        _check_accuracy(tw.gelu, F.gelu, [make_random(row_count, 32)])
    for input in (make_random(32, 21).T, make_random(21, 64)[:, :32], make_random(1, 32).expand(21, 32)):
        _check_accuracy(tw.gelu, F.gelu, [input])
    assert tw.gelu(make_random(21, 32)[3:3]).shape == (0, 32)


@pytest.mark.cpu
def test_deterministic_results_do_not_depend_on_earlier_shapes():
    x, weight = make_random(64, 2048), make_random(16, 2048)
    torch.use_deterministic_algorithms(True)
    try:
        with mock.patch.object(bucket_planner, "_trace_plan") as trace_plan:
            actual = [tw.linear(x[:row_count], weight) for row_count in (33, 35, 63)][-1]
        plan_cache.clear_plan_caches()
        assert_identical([actual], [tw.linear(x[:63], weight)])
    finally:
        torch.use_deterministic_algorithms(False)
    trace_plan.assert_not_called()  # the interpreter's choices come from the cost model


def test_shared_plan_retries_without_a_workspace_at_its_own_shape(monkeypatch):
    get_allocator, failures = launcher.get_allocator, []

    def get_failing_allocator(device):
        def allocate(*layout):
            if failures:
                raise failures.pop()
            return get_allocator(device)(*layout)

        return allocate

    monkeypatch.setattr(launcher, "get_allocator", get_failing_allocator)
    function, reference = (torch.autocast(DEVICE, torch.bfloat16)(linear) for linear in (tw.linear, F.linear))
    for row_count in (17, 19):
        _check_linear(row_count, None, function, reference, torch.float32)
    failures.append(torch.OutOfMemoryError())
    _check_linear(23, None, function, reference, torch.float32)
    assert not failures


def test_symbolic_plan_that_differs_from_the_exact_plan_is_not_used(monkeypatch):
    monkeypatch.setattr(SymbolicView, "storage_offset", lambda view: 8)
    _check_accuracy(tw.gelu, F.gelu, [make_random(17, 32)])
    for row_count in (19, 21):
        with pytest.warns(bucket_planner.SymbolicPlanWarning, match="differs from the exact plan"):
            _check_accuracy(tw.gelu, F.gelu, [make_random(row_count, 32)])

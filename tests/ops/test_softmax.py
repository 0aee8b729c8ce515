"""Tests specific to `tw.softmax` and `tw.log_softmax`. The rules that all operators share are in tests/contract."""

import pytest
import torch

import tileweld as tw
from tests.cases import CASES_BY_NAME, DEVICE
from tests.checks import assert_accurate, assert_identical, evaluate, list_kernel_names, make_grad_outputs, make_random
from tileweld.kernels.softmax import task as softmax_task
from tileweld.planning import plan_cache
from tileweld.planning.task import Task


def test_softmax_isolates_unaligned_rows():
    for rows, cols in ((16, 77), (8, 1017), (8, 1023), (83, 50771)):
        x, grad = make_random(rows, cols), make_random(rows, cols)
        x[1], x[3, 0], x[5, -1], grad[6] = torch.nan, 90, 90, torch.inf
        assert_accurate(tw.softmax, lambda x: torch.softmax(x, -1), [x], [grad])


@pytest.mark.parametrize("dim", range(-4, 4))
def test_log_softmax_supports_every_dim(dim):
    assert_accurate(lambda x: tw.log_softmax(x, dim), lambda x: torch.log_softmax(x, dim), [make_random(3, 5, 17, 4)])


@pytest.mark.parametrize(
    ("input_dtype", "output_dtype"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)]
)
def test_softmax_casts_to_dtype(input_dtype, output_dtype):
    x = make_random(7, 33, dtype=input_dtype)
    grads = [make_random(7, 33, dtype=output_dtype)]
    actual, expected = (
        evaluate(lambda x, f=f: f(x, -1, output_dtype), [x], grads) for f in (tw.softmax, torch.softmax)
    )
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=1e-4)


@pytest.mark.parametrize(("query_count", "key_count"), [(1, 9), (4, 9), (9, 9), (9, 4), (32, 197), (33, 197)])
def test_causal_softmax_aligns_the_mask_to_the_last_query(query_count, key_count):
    case = CASES_BY_NAME["causal_softmax"]
    result, _ = assert_accurate(case.function, case.reference, case.make_inputs(m=query_count, k=key_count))
    assert (result[:, -1] > 0).all()
    assert result[:, : max(query_count - key_count, 0)].isnan().all()


@pytest.mark.parametrize("transposed", [False, True])
def test_causal_softmax_ignores_masked_elements(transposed):
    case = CASES_BY_NAME["causal_softmax"]
    (x,) = case.make_inputs(m=24, k=24)
    x, grads = x.mT if transposed else x, make_grad_outputs(case.reference, [x])
    causal_mask = torch.ones(24, 24, dtype=torch.bool, device=DEVICE).triu(1)
    with_nans = [tensor.clone().masked_fill_(causal_mask, torch.nan) for tensor in (x, *grads)]
    assert_identical(
        evaluate(case.function, with_nans[:1], with_nans[1:]),
        assert_accurate(case.function, case.reference, [x], grads),
    )


def test_softmax_of_fully_masked_row_is_nan_with_zero_gradient():
    case = CASES_BY_NAME["masked_softmax"]
    x, mask = case.make_inputs()
    mask[0] = False
    result, gradient = assert_accurate(case.function, case.reference, [x, mask])
    assert result[0].isnan().all()
    assert (gradient[0] == 0).all()


def test_softmax_rejects_integer_mask():
    with pytest.raises(RuntimeError, match=r"mask is torch\.int64"):
        tw.softmax(make_random(2, 3), mask=torch.ones(3, dtype=torch.int64, device=DEVICE))


@pytest.mark.parametrize("method", ["multi_cta", "two_pass"])
def test_softmax_merges_fully_masked_and_nan_slices(method, monkeypatch):
    rank_configs = Task.rank_configs
    monkeypatch.setattr(
        Task, "rank_configs", lambda *arguments: [c for c in rank_configs(*arguments) if c.method == method]
    )
    x = make_random(4, 40002)
    x[0, :30000], x[1], x[2, 20000:30000], x[3, -1] = -torch.inf, -torch.inf, torch.nan, 60
    assert_accurate(tw.softmax, lambda x: torch.softmax(x, -1), [x])


@pytest.mark.gpu
def test_multi_cta_softmax_is_bitwise_identical_after_poll_timeout(monkeypatch):
    x = make_random(600, 131072)
    grads = [make_random(600, 131072)]
    assert "softmax_multi_cta_kernel" in list_kernel_names(tw.softmax, x)
    expected = evaluate(tw.softmax, [x], grads)
    monkeypatch.setattr(softmax_task, "_MAX_POLL_COUNT", 0)
    plan_cache.clear_plan_caches()
    assert_identical(evaluate(tw.softmax, [x], grads), expected)


@pytest.mark.parametrize("name", ["log_softmax", "causal_softmax"])
@pytest.mark.parametrize("length", [1032, 1101])
def test_softmax_copies_long_transposed_rows(name, length, monkeypatch):
    monkeypatch.setattr(softmax_task, "_MIN_COPY_ELEMENTS", 0)
    case = CASES_BY_NAME[name]
    x, grad = (make_random(1, length, 8).mT for _ in range(2))
    assert_accurate(case.function, case.reference, [x], [grad])
    assert list_kernel_names(case.function, x) == ["pointwise_kernel", "softmax_single_pass_kernel"]


@pytest.mark.parametrize("strides", [(0, 1, 8), (8, 1, 0)], ids=["batch", "row"])
def test_softmax_does_not_copy_broadcast_rows(strides, monkeypatch):
    monkeypatch.setattr(softmax_task, "_MIN_COPY_ELEMENTS", 0)
    case = CASES_BY_NAME["log_softmax"]
    x = make_random(1032, 8).as_strided((2, 8, 1032), strides)
    torch.testing.assert_close(case.function(x), case.reference(x))
    assert "pointwise_kernel" not in list_kernel_names(case.function, x)


def test_softmax_supports_few_long_columns():
    assert_accurate(lambda x: tw.softmax(x, 0), lambda x: torch.softmax(x, 0), [make_random(20011, 24)])


@pytest.mark.parametrize("shape", [(), (1,), (5,), (2**20 + 11,), (2, 3, 4, 5, 6)])
def test_softmax_supports_any_rank(shape):
    assert_accurate(lambda x: tw.softmax(x, 0), lambda x: torch.softmax(x, 0), [make_random(*shape)])

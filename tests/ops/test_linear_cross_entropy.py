"""Tests specific to `tw.linear_cross_entropy`. The rules that all operators share are in tests/contract."""

import functools

import pytest
import torch

import tileweld as tw
from tests.cases import CASES_BY_NAME, DEVICE, compute_head_loss
from tests.checks import assert_accurate, assert_identical, evaluate, make_random
from tileweld.dispatch import records
from tileweld.planning.layouts import get_flat_storage

REDUCTIONS = ["mean", "sum", "none"]
WORKING_BYTES = [pytest.param(2**30, id="single_chunk"), pytest.param(2048, id="chunked")]
ALL_OPTIONS = {"label_smoothing": 0.1, "softcap": 3.0, "ignore_index": 2}


def make_labels(*shape, class_count):
    return torch.randint(class_count, shape, device=DEVICE)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("working_bytes", WORKING_BYTES)
@pytest.mark.parametrize("class_count", [7, 77])
def test_linear_cross_entropy_supports_all_options(class_count, working_bytes, reduction):
    tensors = CASES_BY_NAME["linear_cross_entropy"].make_inputs(
        torch.bfloat16, m=70 if class_count == 7 else 19, n=class_count
    )
    tensors[2] = make_labels(2, tensors[0].shape[1] + 1, class_count=class_count)[
        :, 1:
    ]  # a strided view, like the shifted labels of a causal LM
    weight, options = make_random(class_count, dtype=torch.float32).abs() * 1000, ALL_OPTIONS | {"reduction": reduction}
    assert_accurate(
        functools.partial(tw.linear_cross_entropy, weight=weight, working_bytes=working_bytes, **options),
        lambda *layer: compute_head_loss(
            *layer, weight=weight if layer[0].itemsize < 8 else weight.double(), **options
        ),
        tensors,
    )


@pytest.mark.parametrize("working_bytes", WORKING_BYTES)
def test_linear_cross_entropy_is_float32_loss_of_rounded_logits(working_bytes):
    x, weight, target, _ = CASES_BY_NAME["linear_cross_entropy"].make_inputs(torch.bfloat16)
    actual = tw.linear_cross_entropy(x, weight, target, working_bytes=working_bytes)
    torch.testing.assert_close(actual, compute_head_loss(x, weight, target), rtol=1e-6, atol=0)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"reduction": "sum"}], ids=str)
@pytest.mark.parametrize("working_bytes", WORKING_BYTES)
def test_linear_cross_entropy_matches_pytorch_when_all_labels_are_ignored(working_bytes, options):
    tensors = CASES_BY_NAME["linear_cross_entropy"].make_inputs()
    tensors[2].fill_(-100)
    function = functools.partial(tw.linear_cross_entropy, working_bytes=working_bytes, **options)
    grads = [torch.ones((), device=DEVICE)]
    assert_identical(
        evaluate(function, tensors, grads), evaluate(functools.partial(compute_head_loss, **options), tensors, grads)
    )


@pytest.mark.parametrize("weights", [[1, 0, 0, 1, 1], [torch.inf, 1, 1, 1, 1]])
@pytest.mark.parametrize("working_bytes", [1, 2**30])
def test_linear_cross_entropy_propagates_nan_from_class_weights(working_bytes, weights):
    tensors = [
        *CASES_BY_NAME["linear_cross_entropy"].make_inputs(b=1, m=3, n=5)[:2],
        torch.tensor([[1, 2, -100]], device=DEVICE),
    ]
    weight, grads = torch.tensor(weights, device=DEVICE).float(), [torch.ones((), device=DEVICE)]
    actual = evaluate(
        functools.partial(tw.linear_cross_entropy, weight=weight, working_bytes=working_bytes), tensors, grads
    )
    expected = evaluate(functools.partial(compute_head_loss, weight=weight), tensors, grads)
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_linear_cross_entropy_float16_gradients_do_not_underflow():
    x, weight, target, bias = CASES_BY_NAME["linear_cross_entropy"].make_inputs(torch.float16)
    bias[28:] = -18  # probabilities near 1e-10
    tensors, grads = [x, weight, target.clamp(max=27), bias], [torch.tensor(2.0**16, device=DEVICE)]
    actual = evaluate(functools.partial(tw.linear_cross_entropy, working_bytes=2048), tensors, grads)[-1]
    expected = evaluate(compute_head_loss, [x.double(), weight.double(), tensors[2], bias.double()], grads)[-1]
    torch.testing.assert_close(actual[28:].double(), expected[28:], rtol=0.02, atol=1e-7)


@pytest.mark.parametrize(
    ("reduction", "is_weight_frozen", "gemm_count"), [("mean", False, 3), ("mean", True, 2), ("none", False, 4)]
)
def test_linear_cross_entropy_bounds_gemm_count_and_working_memory(reduction, is_weight_frozen, gemm_count):
    max_buffer_bytes = []
    for token_count in (64, 256):
        x, weight, target, _ = CASES_BY_NAME["linear_cross_entropy"].make_inputs(
            torch.bfloat16, b=1, m=token_count, k=16, n=512
        )
        function = functools.partial(tw.linear_cross_entropy, reduction=reduction, working_bytes=32 * 1024)
        grads = [torch.ones(target.shape if reduction == "none" else (), device=DEVICE)]
        with records.record_calls() as events:
            evaluate(function, [x, weight, target], grads, grad_indices=[0] if is_weight_frozen else None)
        assert (
            sum(step.task.get_flops() for event in events for step in event.plan.steps)
            == gemm_count * 2 * token_count * 16 * 512
        )
        views = [view for event in events for launch in event.plan.launches for view in launch.get_views()]
        max_buffer_bytes.append(max(get_flat_storage(view).nbytes for view in views if view.dtype == torch.bfloat16))
    assert max_buffer_bytes == [32 * 1024] * 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reduction": "average"}, ValueError, "reduction is 'average'"),
        ({"label_smoothing": 1.5}, RuntimeError, "label_smoothing is 1.5"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"working_bytes": 0}, ValueError, "working_bytes must be"),
    ],
)
def test_linear_cross_entropy_rejects_invalid_options(options, error, message):
    with pytest.raises(error, match=message):
        tw.linear_cross_entropy(*CASES_BY_NAME["linear_cross_entropy"].make_inputs(), **options)

"""Rules 1 to 4 of docs/numerics.md, for every operator."""

import pytest
import torch

from tests.checks import assert_accurate, assert_identical, evaluate, make_grad_outputs, to_float64


def test_outputs_and_gradients_are_accurate(case, dtype):
    assert_accurate(case.function, case.reference, case.make_inputs(dtype))


@pytest.mark.parametrize("distribution", ["offset", "constant", "large", "tiny"])
def test_badly_scaled_input_is_accurate(case, dtype, distribution):
    tensors = case.make_inputs(dtype)
    first = tensors[0].float()
    first = {
        "offset": first + 300,
        "constant": first[..., :1].expand_as(first).contiguous() * 100,
        "large": first * 300,  # its square overflows float16
        "tiny": first * 1e-4,  # its square underflows float16
    }[distribution]
    assert_accurate(case.function, case.reference, [first.to(dtype), *tensors[1:]])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_positions_match_pytorch(case, dtype, value):
    tensors = case.make_inputs(dtype)
    tensors[0].view(-1)[45] = value
    grads = make_grad_outputs(case.reference, tensors)
    actual_values = [tensor.cpu() for tensor in evaluate(case.function, tensors, grads)]
    # The reference runs on the CPU, because PyTorch's CUDA RMSNorm propagates an infinity to the whole row.
    expected_values = evaluate(
        case.reference, *([tensor.cpu() for tensor in group] for group in (to_float64(tensors), grads))
    )
    for index, (actual, expected) in enumerate(zip(actual_values, expected_values, strict=True)):
        assert torch.equal(actual.isfinite(), expected.isfinite()), index
        if index < len(grads):
            assert torch.equal(actual.isnan(), expected.isnan())


def test_repeated_call_is_bitwise_reproducible(case):
    tensors = case.make_inputs(torch.bfloat16, m=150)
    grads = make_grad_outputs(case.reference, tensors)
    assert_identical(evaluate(case.function, tensors, grads), evaluate(case.function, tensors, grads))

"""The tensors that each operator saves for backward, and what the caller may do with its inputs afterward."""

import pytest
import torch
import torch.nn.functional as F

from tests.cases import CASES, CASES_BY_NAME, DEVICE
from tests.checks import assert_identical, capture_saved_tensors, evaluate, make_grad_outputs, make_leaves
from tileweld.dispatch.operator import as_tuple


def list_weight_indices(case):
    """Return the indices of the weights and biases: the floating-point vectors and matrices after the first input."""
    specs = enumerate(case.get_input_specs(torch.float32))
    return [index for index, (shape, dtype) in specs if index and len(shape) <= 2 and dtype.is_floating_point]


def saves_tensor_derived_from_weights(function, tensors, weight_indices):
    """Return whether `function` saves a tensor that is computed from the weights alone, in any layout or dtype.

    With NaN activations, every value that depends on them is NaN. A saved tensor that still changes with the weights,
    and is not an input itself, therefore contains such a copy.
    """

    def capture_intermediates():
        inputs = list(tensors)
        for index, tensor in enumerate(tensors):
            if index in weight_indices:
                inputs[index] = torch.randn_like(tensor)
            elif tensor.is_floating_point():
                inputs[index] = torch.full_like(tensor, torch.nan)
        with torch.autocast(DEVICE, torch.bfloat16):
            _, saved = capture_saved_tensors(function, make_leaves(inputs))
        input_addresses = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        return [tensor for tensor in saved if tensor.untyped_storage().data_ptr() not in input_addresses]

    pairs = zip(capture_intermediates(), capture_intermediates(), strict=True)
    return not all(torch.allclose(first, second, rtol=0, atol=0, equal_nan=True) for first, second in pairs)


@pytest.mark.parametrize("case", list(filter(list_weight_indices, CASES)), ids=lambda case: case.name)
def test_no_copy_of_a_weight_is_saved(case):
    assert not saves_tensor_derived_from_weights(case.function, case.make_inputs(), list_weight_indices(case))


@pytest.mark.parametrize(
    "copy_weight",
    [
        lambda weight: weight.bfloat16(),
        lambda weight: weight.T.contiguous(),
        lambda weight: F.pad(weight.bfloat16(), (0, 8)),
        lambda weight: (weight * 16).to(torch.int8).flatten(),
    ],
    ids=["cast", "transposed", "padded", "quantized"],
)
def test_saved_copy_of_a_weight_is_detected(copy_weight):
    class SaveWeightCopy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias):
            ctx.save_for_backward(x, copy_weight(weight))
            return F.linear(x, weight, bias)

    case = CASES_BY_NAME["linear"]
    assert saves_tensor_derived_from_weights(SaveWeightCopy.apply, case.make_inputs(), list_weight_indices(case))


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_autocast_input_can_change_in_place_where_pytorch_saves_a_copy(case, input_dtype):
    if "nk" not in case.shapes and "kn" not in case.shapes and case.name not in ("layer_norm", "rms_norm"):
        pytest.skip("autocast copies only the inputs of GEMMs and norms")
    if case.name == "broadcast_matmul" and input_dtype == torch.bfloat16:
        pytest.skip("PyTorch copies it to broadcast it, not to cast it")
    first, *others = case.make_inputs(m=3)
    tensors = [first.to(input_dtype), *others]

    def run_under_autocast(function, changes_input):
        def run(x, *rest):
            x = x.clone()
            with torch.autocast(DEVICE, torch.bfloat16):
                outputs = function(x, *rest)
            if changes_input:
                x += 1
            return outputs

        return run

    grads = make_grad_outputs(run_under_autocast(case.reference, False), tensors)
    try:
        evaluate(run_under_autocast(case.reference, True), tensors, grads)
    except RuntimeError:
        pytest.skip("PyTorch saves the input itself")
    actual, expected = (evaluate(run_under_autocast(case.function, flag), tensors, grads) for flag in (True, False))
    assert_identical(actual, expected)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("trained_index", [0, 1])
def test_frozen_inputs_can_be_inference_tensors(case, trained_index, autocast):
    tensors = case.make_inputs(m=3)
    if trained_index >= len(tensors) or not tensors[trained_index].is_floating_point():
        pytest.skip("no such input")
    function = torch.autocast(DEVICE, torch.bfloat16, enabled=autocast)(case.function)
    grads = make_grad_outputs(function, tensors)
    expected = evaluate(function, tensors, grads, [trained_index])
    with torch.inference_mode():
        frozen = [tensor.clone() for tensor in tensors]
    frozen[trained_index] = tensors[trained_index]
    assert_identical(evaluate(function, frozen, grads, [trained_index]), expected)


@pytest.mark.cpu
def test_vmap_over_backward_matches_pytorch(case):
    tensors = case.make_inputs(m=3)
    cotangents = [torch.stack([grad, grad.sin()]) for grad in make_grad_outputs(case.reference, tensors)]

    def compute_batched_gradients(function):
        inputs = make_leaves(tensors)
        outputs, trained = as_tuple(function(*inputs)), [tensor for tensor in inputs if tensor.requires_grad]
        return torch.vmap(lambda *grads: torch.autograd.grad(outputs, trained, grads, retain_graph=True))(*cotangents)

    torch.testing.assert_close(*map(compute_batched_gradients, (case.function, case.reference)), rtol=1e-4, atol=1e-4)

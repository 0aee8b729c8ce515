"""Shared assertions, and functions that run an operator or inspect what it ran and saved."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.cases import DEVICE
from tileweld.dispatch import records
from tileweld.dispatch.operator import as_tuple


def make_random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def make_leaves(tensors, grad_indices=None):
    """Detach `tensors`. Those at `grad_indices`, by default all floating-point ones, require a gradient."""
    return [
        tensor.detach().requires_grad_(tensor.is_floating_point() and (grad_indices is None or index in grad_indices))
        for index, tensor in enumerate(tensors)
    ]


def to_float64(tensors):
    return [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]


def make_grad_outputs(function, tensors):
    with torch.no_grad():
        return [
            torch.randn(output.shape, dtype=output.dtype, device=output.device)
            for output in as_tuple(function(*tensors))
        ]


def evaluate(function, tensors, grads, grad_indices=None):
    """Return the outputs, followed by the gradients of the arguments that `make_leaves` selects."""
    tensors = make_leaves(tensors, grad_indices)
    outputs = as_tuple(function(*tensors))
    pairs = [
        (output, grad.to(output.dtype)) for output, grad in zip(outputs, grads, strict=True) if output.requires_grad
    ]
    inputs = [tensor for tensor in tensors if tensor.requires_grad]
    gradients = (
        torch.autograd.grad([output for output, _ in pairs], inputs, [grad for _, grad in pairs]) if inputs else ()
    )
    return [output.detach() for output in outputs] + list(gradients)


def assert_within_contract(actual_values, pytorch_values, float64_values):
    """Assert that each value's largest error against float64 is at most twice PyTorch's, plus about one rounding."""
    for index, (actual, pytorch, exact) in enumerate(zip(actual_values, pytorch_values, float64_values, strict=True)):
        assert (actual.shape, actual.dtype) == (pytorch.shape, pytorch.dtype), index
        finite = exact.isfinite() & pytorch.isfinite()
        nonfinite = ~exact.isfinite() & ~pytorch.isfinite()
        assert (actual.isfinite() | ~finite).all(), f"value {index} is not finite where PyTorch's is"
        assert not actual[nonfinite].isfinite().any(), f"value {index} is finite where PyTorch's is not"
        if finite.any():
            error, pytorch_error = (
                (value.double() - exact).where(finite, 0).abs().max().item() for value in (actual, pytorch)
            )
            max_magnitude = exact.where(finite, 0).abs().max().item()
            rounding_error = torch.finfo(actual.dtype).eps * max(max_magnitude, torch.finfo(actual.dtype).tiny)
            assert error <= 2 * pytorch_error + rounding_error, (
                f"value {index}: error {error:.3g}, PyTorch's {pytorch_error:.3g}"
            )


def assert_accurate(function, reference, tensors, grads=None, grad_indices=None):
    """Assert that `function` is within the contract and does not fall back. Return its outputs and gradients."""
    grads = make_grad_outputs(reference, tensors) if grads is None else grads
    with records.record_calls() as calls:
        actual = evaluate(function, tensors, grads, grad_indices)
    assert calls
    assert not [call for call in calls if isinstance(call, records.FallbackCall)]
    exact = evaluate(reference, to_float64(tensors), grads, grad_indices)
    assert_within_contract(actual, evaluate(reference, tensors, grads, grad_indices), exact)
    return actual


def assert_identical(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0, equal_nan=True)


class OpRecorder(TorchDispatchMode):
    """Records the op and arguments of each call of Tileweld's registered ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "tileweld":
            self.calls.append((function, args))
        return function(*args, **(kwargs or {}))


def list_kernel_names(function, *arguments):
    with records.record_calls() as calls:
        function(*arguments)
    return [launch.kernel.fn.__name__ for call in calls for launch in call.plan.launches]


def list_operator_calls(function, *arguments):
    """Return the names of the operators that ran kernels, once per call."""
    with records.record_calls() as calls:
        function(*arguments)
    return [call.name for call in calls if isinstance(call, records.KernelCall)]


def capture_saved_tensors(function, tensors):
    """Return the outputs of `function`, and the tensors that it saved for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        outputs = as_tuple(function(*tensors))
    return outputs, saved


def get_saved_bytes(function, tensors):
    """Return the size of the storages that `function` saves for backward, excluding its inputs and outputs."""
    outputs, saved = capture_saved_tensors(function, make_leaves(tensors))
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
    for tensor in (*tensors, *outputs):
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(sizes.values())

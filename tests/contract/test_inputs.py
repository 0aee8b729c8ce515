"""Rules 5 to 8 of docs/numerics.md, for every operator."""

import contextlib
import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import tileweld as tw
from tests.cases import DEVICE
from tests.checks import assert_accurate, assert_identical, evaluate, make_grad_outputs, make_leaves, to_float64
from tileweld.dispatch import records
from tileweld.dispatch.operator import as_tuple

SIZES = st.sampled_from([1, 2, 7, 8, 31, 64, 67, 131, 264])
FEW_EXAMPLES = settings(
    max_examples=4,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)


def _restride(tensor, order, step, offset):
    """Copy `tensor` into a view with the dimension order `order`, whose storage is otherwise NaN."""
    shape = [tensor.shape[dim] for dim in order]
    fill_value = torch.nan if tensor.is_floating_point() else False
    storage = torch.full((tensor.numel() * step + 128,), fill_value, dtype=tensor.dtype, device=tensor.device)
    view = storage[offset : offset + tensor.numel() * step : step].view(shape)
    return view.permute([order.index(dim) for dim in range(tensor.ndim)]).copy_(tensor)


LAYOUTS = {
    "reversed": lambda tensor: _restride(tensor, list(reversed(range(tensor.ndim))), 1, 64),
    "strided": lambda tensor: _restride(tensor, list(range(tensor.ndim)), 3, 64),
    "misaligned": lambda tensor: _restride(tensor, list(range(tensor.ndim)), 1, 33),
    "expanded": lambda tensor: tensor[:1].expand_as(tensor) if tensor.ndim else tensor,
}


@FEW_EXAMPLES
@given(b=st.sampled_from([1, 3]), m=SIZES, k=SIZES.filter(lambda size: size > 2), n=SIZES)
def test_any_shape_is_accurate(case, guarded_buffers, b, m, k, n):
    assert_accurate(case.function, case.reference, case.make_inputs(torch.float16, b=b, m=m, k=k, n=n))


@pytest.mark.usefixtures("wide_norm_strips")
def test_very_long_rows_are_accurate(case, guarded_buffers):
    assert_accurate(
        case.function,
        case.reference,
        case.make_inputs(torch.bfloat16, b=1, h=1, m=2, n=8, k=1031 if "kk" in case.shapes else 20011),
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs_and_gradients_are_accurate(case, layout, guarded_buffers):
    tensors = case.make_inputs(torch.bfloat16)
    grads = make_grad_outputs(case.reference, tensors)
    assert_accurate(case.function, case.reference, *(list(map(LAYOUTS[layout], group)) for group in (tensors, grads)))


@pytest.mark.cpu
@pytest.mark.parametrize("dimension", "mn")
def test_empty_input_matches_pytorch(case, dimension):
    if dimension == "n" and "#" in case.shapes:
        pytest.skip("no label is valid without classes")
    tensors = case.make_inputs(**{dimension: 0})
    grads = make_grad_outputs(case.reference, tensors)
    torch.testing.assert_close(
        *(evaluate(function, tensors, grads) for function in (case.function, case.reference)), equal_nan=True
    )


def test_offsets_beyond_int32_are_accurate(case):
    first, *others = case.make_inputs(torch.bfloat16, b=1, h=1, **{case.shapes.split()[0][-2]: 3})
    step = 2**30 + 8
    strides = [0] * (first.ndim - 2) + [step, 1]
    strided = torch.empty(2 * step + 64, dtype=first.dtype, device=DEVICE).as_strided(first.shape, strides)
    # PyTorch gets a contiguous copy: cuBLAS itself reads out of bounds at such a stride.
    assert_accurate(
        case.function, lambda x, *rest: case.reference(x.contiguous(), *rest), [strided.copy_(first), *others]
    )


def _get_error_message(case, tensors):
    """Assert that the operator raises PyTorch's exception type before any launch, and return its message."""
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError)) as expected_error:
        case.reference(*tensors)
    with records.record_calls() as calls, pytest.raises(expected_error.type) as actual_error:
        case.function(*tensors)
    assert all(isinstance(call, records.FallbackCall) for call in calls)
    return str(actual_error.value)


def test_invalid_argument_raises_pytorchs_error_type_with_its_name(case):
    first, *others = case.make_inputs()
    if case.invalid_argument is None:
        assert "input is torch.complex64" in _get_error_message(case, [first.cfloat(), *others])
    else:
        second = others[0].narrow(-2 if case.invalid_argument == "other" else -1, 0, 5)
        assert case.invalid_argument in _get_error_message(case, [first, second, *others[1:]])


class _Subclass(torch.Tensor):
    pass


@pytest.mark.cpu
@pytest.mark.parametrize(("variant", "reason"), [("float64", "float64"), ("subclass", "_Subclass"), ("meta", "meta")])
def test_unsupported_tensor_falls_back(case, variant, reason):
    tensors = case.make_inputs()
    tensors = {
        "float64": to_float64(tensors),
        "subclass": [tensors[0].as_subclass(_Subclass), *tensors[1:]],
        "meta": [tensor.to("meta") for tensor in tensors],
    }[variant]
    assert reason in tw.explain(case.function, *tensors).calls[0].fallback
    torch.testing.assert_close(case.function(*tensors), case.reference(*tensors))


@pytest.mark.cpu
def test_lazily_negated_input_matches_pytorch(case):
    first, *others = case.make_inputs()
    torch.testing.assert_close(case.function(torch._neg_view(first), *others), case.reference(-first, *others))


@pytest.mark.cpu
def test_torch_func_and_forward_ad_match_pytorch(case):
    first, *others = case.make_inputs()
    tangent, stack = torch.randn_like(first), torch.stack([first, 2 * first])

    def apply_transforms(function):
        def compute_first_output(x):
            return as_tuple(function(x, *others))[0]

        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.unpack_dual(
                compute_first_output(torch.autograd.forward_ad.make_dual(first, tangent))
            )
        grad = torch.func.grad(lambda x: compute_first_output(x).square().sum())(first)
        return (
            torch.vmap(compute_first_output)(stack),
            grad,
            torch.func.jvp(compute_first_output, (first,), (tangent,)),
            dual.tangent,
        )

    torch.testing.assert_close(apply_transforms(case.function), apply_transforms(case.reference), rtol=1e-4, atol=1e-4)


@pytest.mark.cpu
def test_second_derivatives_and_batched_gradients_match_pytorch(case):
    tensors = case.make_inputs()
    grads = make_grad_outputs(case.reference, tensors)

    def compute_derivatives(function):
        inputs = make_leaves(tensors)
        trained = [tensor for tensor in inputs if tensor.requires_grad]
        outputs = as_tuple(function(*inputs))
        stacked = [torch.stack([grad, -grad]) for grad in grads]
        batched = torch.autograd.grad(outputs, trained, stacked, retain_graph=True, is_grads_batched=True)
        loss = sum((output * grad).sin().sum() for output, grad in zip(outputs, grads, strict=True))
        penalty = sum(grad.square().sum() for grad in torch.autograd.grad(loss, trained, create_graph=True))
        return *batched, *torch.autograd.grad(penalty, trained)

    for actual, expected in zip(compute_derivatives(case.function), compute_derivatives(case.reference), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def test_kernel_error_propagates(case, monkeypatch):
    def raise_error(*arguments):
        raise RuntimeError("broken kernel")

    monkeypatch.setattr(tw.runtime.launcher, "generate_launcher", lambda *arguments: raise_error)
    with pytest.raises(RuntimeError, match="broken kernel"):
        case.function(*case.make_inputs())


@pytest.mark.gpu
def test_cpu_tensors_fall_back(case):
    tensors = case.make_inputs(device="cpu")
    assert_identical(as_tuple(case.function(*tensors)), as_tuple(case.reference(*tensors)))


@pytest.mark.parametrize("setup_code", ["", "sys.modules['triton'] = None"])
def test_import_needs_no_triton_and_does_not_initialize_cuda(setup_code):
    program = f"""
import os, sys
os.environ.pop("TRITON_INTERPRET", None)
{setup_code}
import torch, tileweld as tw
x = torch.randn(3, 4)
assert torch.equal(tw.gelu(x), torch.nn.functional.gelu(x))
assert "input is on cpu" in str(tw.explain(tw.softmax, x))
assert sys.modules.get("triton") is None and not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.cpu
def test_repeated_call_detects_changed_arguments_and_settings(case):
    """The third call is matched by guards, and not by its dispatch key."""
    tensors = case.make_inputs()
    for _ in range(3):
        expected = as_tuple(case.function(*tensors))
    first, *others = tensors
    for layout in ("reversed", "misaligned"):
        torch.testing.assert_close(as_tuple(case.function(LAYOUTS[layout](first), *others)), expected)
    torch.testing.assert_close(case.function(torch._neg_view(first), *others), case.reference(-first, *others))
    assert as_tuple(case.function(*make_leaves(tensors)))[0].requires_grad
    for unsupported in (torch.nested.nested_tensor([first, first]), first.to_mkldnn(), "text") if others else ():
        with contextlib.suppress(Exception):  # PyTorch may raise, but the guards must not abort the process
            case.function(first, unsupported, *others[1:])
    with torch.autograd.forward_ad.dual_level():
        dual = as_tuple(case.function(torch.autograd.forward_ad.make_dual(first, first), *others))[0]
        assert torch.autograd.forward_ad.unpack_dual(dual).tangent is not None
    for dtype in (torch.bfloat16, torch.bfloat16, torch.bfloat16, torch.float16):
        with torch.autocast(DEVICE, dtype):
            assert as_tuple(case.function(*tensors))[0].dtype == as_tuple(case.reference(*tensors))[0].dtype

"""Sends each operator call to its cached kernels, its registered custom op, or the PyTorch fallback."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tileweld.compat.dispatch_state import get_dispatch_mode_count, is_flop_counter_active
from tileweld.compat.function_modes import get_mode_fallback_reason, is_function_mode_enabled
from tileweld.compat.tracing import TRACEABLE_TENSOR_TYPES, is_exporting_onnx
from tileweld.dispatch import buckets, custom_ops
from tileweld.dispatch.autograd import OperatorBackward, make_autograd_function
from tileweld.dispatch.cache import DispatchCache
from tileweld.dispatch.key import BASE_TENSOR_TYPES, DispatchKey, Sizes, get_autocast_dtype, get_dispatch_key
from tileweld.dispatch.operator import Operator, as_tuple
from tileweld.dispatch.operator_plans import get_layouts, plan_forward, prefetch_backward
from tileweld.dispatch.records import FallbackCall, record_call
from tileweld.dispatch.saved_copies import CopyDtypes, copy_inputs, get_copy_dtypes
from tileweld.planning.plan import Runner
from tileweld.planning.plan_cache import make_plan_cache

_HAS_TRITON = importlib.util.find_spec("triton") is not None

type Dispatcher = Callable[[tuple[Any, ...], tuple[Any, ...]], tuple[Tensor, ...]]


class FallbackReason(NamedTuple):
    message: str
    may_be_user_error: bool = False  # if so, `message` becomes the message of any exception that PyTorch raises


def make_dispatcher(operator: type[Operator]) -> Dispatcher:
    """Return a function from (tensors, options), both in the order of `operator`'s fields, to its outputs."""
    cache = DispatchCache(operator.uses_gemm, make_plan_cache, operator)
    custom_op = custom_ops.register_operator(operator)
    autograd_function = make_autograd_function(operator)

    def dispatch_call(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Tensor, ...]:
        if is_function_mode_enabled() and (message := get_mode_fallback_reason()):
            call = operator(get_autocast_dtype(tensors[0]), *tensors, *options)
            if is_dynamo_compiling():
                return as_tuple(call.compute_reference())
            return run_fallback(call, FallbackReason(message))
        if is_dynamo_compiling():
            call = operator(get_autocast_dtype(tensors[0]), *tensors, *options)
            return _trace_call(call, custom_op, tensors, options)
        if (outputs := cache.run(tensors, options)) is not None:
            return outputs
        key = get_dispatch_key(tensors, options, operator.uses_gemm)
        call = operator(get_autocast_dtype(tensors[0]), *tensors, *options)
        if key is None and get_dispatch_mode_count():
            if is_flop_counter_active():
                return run_fallback(call, FallbackReason("FlopCounterMode counts only PyTorch's operators"))
            return _trace_call(call, custom_op, tensors, options)
        if (reason := get_fallback_reason(call, BASE_TENSOR_TYPES, is_launchable=key is not None)) is not None:
            return run_fallback(call, reason)
        assert key is not None
        if copy_dtypes := get_copy_dtypes(call, _get_needs_grad(tensors)):
            run = _make_copying_runner(call, options, copy_dtypes, autograd_function)
        else:
            run = _make_forward_runner(call, key, cache.get_bucket_key(key, tensors), autograd_function)
        return cache.runners.insert(key, run)(*tensors)

    return dispatch_call


def get_fallback_reason(call: Operator, tensor_types: tuple[type, ...], is_launchable: bool) -> FallbackReason | None:
    """Return why `call` falls back to PyTorch, or None if the kernels support it."""
    for name in call.tensor_names:
        tensor = getattr(call, name)
        if tensor is None and name not in call.required_inputs:
            continue
        if type(tensor) not in tensor_types:
            if isinstance(tensor, Tensor):
                return FallbackReason(f"{name} is a {type(tensor).__name__}")
            return FallbackReason(f"{name} is a {type(tensor).__name__}, expected a Tensor", may_be_user_error=True)
        if tensor.layout != torch.strided or tensor.is_nested:
            return FallbackReason(f"{name} is sparse or nested")
    if message := call.check_arguments():
        return FallbackReason(message, may_be_user_error=True)
    if message := call.check_environment():
        return FallbackReason(message)
    if not is_launchable:
        return FallbackReason("torch.jit.trace is active, or a tensor is lazily negated or has no storage")
    return None if _HAS_TRITON else FallbackReason("Triton is not installed")


def run_fallback(call: Operator, reason: FallbackReason) -> tuple[Tensor, ...]:
    """Run `call` in PyTorch, which decides whether its arguments are invalid and which exception type is raised."""
    record_call(FallbackCall(call.name, reason.message))
    try:
        return as_tuple(call.compute_reference())
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        # Callers recognize an out-of-memory error by its message.
        if reason.may_be_user_error and not isinstance(error, torch.OutOfMemoryError):
            if str(error) != reason.message:  # the reason may be a limit of the kernels, unrelated to `error`
                error.add_note(f"The PyTorch fallback raised: {error}")
            error.args = (f"Tileweld's {call.public_name}: {reason.message}",)
        raise


def _get_needs_grad(tensors: Sequence[Tensor | None]) -> list[bool]:
    return [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in tensors]


def _make_forward_runner(
    call: Operator, key: DispatchKey, bucket_key: buckets.BucketKey, autograd_function: Callable[..., Any]
) -> Runner:
    tensors: list[Any] = call.get_tensors()
    needs_grad, layout_call = _get_needs_grad(tensors), call.with_tensors(get_layouts(tensors))
    if not any(needs_grad):
        mutated_indices = list(map(call.tensor_names.index, call.mutated_inputs))
        wrap_runner = functools.partial(_add_version_increments, mutated_indices) if mutated_indices else None
        return plan_forward(layout_call, tensors[0].device, False, bucket_key, wrap_runner)
    operator_backward = OperatorBackward(layout_call, needs_grad, key)
    if operator_backward.computed_names:
        prefetch_backward(layout_call, tensors[0].device, operator_backward.computed_names)

    def add_autograd(run: Runner, sizes: Sizes) -> Runner:
        return functools.partial(autograd_function, (run, operator_backward.with_sizes(sizes)))

    return plan_forward(layout_call, tensors[0].device, True, bucket_key, add_autograd)


def _add_version_increments(mutated_indices: list[int], run: Runner, sizes: Sizes) -> Runner:
    """Let autograd detect that a tensor which it has saved is written, as with PyTorch's in-place operators."""

    def run_in_place(*tensors: Any) -> tuple[Any, ...]:
        torch.autograd.graph.increment_version([tensors[index] for index in mutated_indices])
        return run(*tensors)

    return run_in_place


def _make_copying_runner(
    call: Operator, options: tuple[Any, ...], copy_dtypes: CopyDtypes, autograd_function: Callable[..., Any]
) -> Runner:
    """Return a runner that copies inputs before forward. Its first call finds the plan for the copies' layouts."""
    operator, autocast = type(call), call.autocast
    run: Runner | None = None

    def run_on_copies(*tensors: Tensor | None) -> tuple[Any, ...]:
        nonlocal run
        inputs = copy_inputs(tensors, copy_dtypes)
        if run is None:
            key: Any = get_dispatch_key(inputs, options, operator.uses_gemm)
            # With the operator as the owner, a call with the copies' layouts would find the plan and skip its copies.
            bucket_key = buckets.get_bucket_key((operator, "copies"), key, inputs[0].shape)
            run = buckets.find_runner(bucket_key) or _make_forward_runner(
                operator(autocast, *inputs, *options), key, bucket_key, autograd_function
            )
        return run(*inputs)

    return run_on_copies


def _trace_call(
    call: Operator, custom_op: Any, tensors: tuple[Any, ...], options: tuple[Any, ...]
) -> tuple[Tensor, ...]:
    """Run `call` as ops that a tracer or dispatch mode can see: `custom_op` if it supports the call, else PyTorch's."""
    if (
        is_exporting_onnx()
        or _may_have_empty_tensor(tensors)
        or get_fallback_reason(call, TRACEABLE_TENSOR_TYPES, is_launchable=True) is not None
    ):
        return as_tuple(call.compute_reference())
    needs_grad = _get_needs_grad(tensors)
    inputs = copy_inputs(tensors, get_copy_dtypes(call, needs_grad))
    outputs = custom_op(*inputs, *options, call.autocast, any(needs_grad), source_hash=custom_ops.SOURCE_HASH)
    return (outputs,) if call.mutated_inputs else tuple(outputs[: call.num_outputs])


def _may_have_empty_tensor(tensors: tuple[Any, ...]) -> bool:
    """Also true for a data-dependent size, as in `x[mask]`, for which the argument checks cannot be evaluated."""
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # slow to import

    return any(isinstance(tensor, Tensor) and guard_or_true(tensor.numel() == 0) for tensor in tensors)

"""Registers an operator as a pair of PyTorch custom ops, for torch.compile, torch.export and dispatch modes."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tileweld.compat.dispatch_state import are_functorch_transforms_active
from tileweld.compat.inductor import register_inductor_fallback
from tileweld.dispatch import buckets
from tileweld.dispatch.autograd import OperatorBackward
from tileweld.dispatch.key import get_dispatch_key
from tileweld.dispatch.operator import Operator
from tileweld.dispatch.operator_plans import get_layouts, plan_backward, plan_forward
from tileweld.planning.plan import Runner
from tileweld.planning.plan_cache import PlanCache, make_plan_cache

# An argument of every registered op, so that torch.compile's caches miss after an upgrade. They key on the forward
# graph, and would otherwise reuse the backward graph and output layouts of another version.
SOURCE_HASH = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
).hexdigest()[:16]
GEMM_OPS: list[Any] = []  # the registered ops whose forward pass contains a GEMM

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "int",
    int | None: "int?",
    float: "float",
    float | None: "float?",
    str: "str",
    str | None: "str?",
    torch.dtype | None: "ScalarType?",
    tuple[int, ...]: "SymInt[]",
}
# Saved torch.export programs refer to arguments by name, so these fields have a different, fixed name in a schema.
_SCHEMA_NAMES = {"residual_is_input": "adds_input", "requires_grad_names": "trained"}
# Also fixed names: the output gradients, the saved intermediates, and the space-separated inputs to differentiate.
_BACKWARD_PARAMETERS = "Tensor[] grads, Tensor[] kept, str wanted"


class _TensorMetadata:
    """The shape and dtype of a tensor that backward must not keep alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype


def register_operator(operator: type[Operator]) -> Any:
    """Define `tileweld::NAME(*tensors, *options, autocast, training)` and its backward op. Return the forward op."""
    runners = make_plan_cache()
    forward_name, backward_name = operator.name, f"{operator.name}_backward"

    def run_forward(*arguments: Any, source_hash: str = "") -> list[Tensor]:
        call, training, device = _make_call(operator, arguments[:-1]), arguments[-1], arguments[0].device
        return _run_cached(
            runners, call, call.get_tensors(), training, lambda call, key: plan_forward(call, device, training, key)
        )

    def run_backward(*arguments: Any, source_hash: str = "") -> list[Tensor]:
        call = _make_call(operator, arguments[:-3])
        grad_outputs, saved_intermediates, names = arguments[-3:]
        tensors = (*grad_outputs, *call.get_tensors(), *saved_intermediates)
        return _run_cached(
            runners, call, tensors, names, lambda call, key: plan_backward(call, tensors, names.split(), key)
        )

    def allocate_outputs(*arguments: Any, source_hash: str = "") -> list[Tensor]:
        register_inductor_fallback(_get_overload(forward_name))
        return _make_call(operator, arguments[:-1]).allocate_outputs(arguments[-1])

    if operator.mutated_inputs:
        mutating_op = _define_op(operator, forward_name, _unwrap_output(run_forward), "bool training")
        mutating_op.register_fake(_unwrap_output(allocate_outputs))
        return _get_overload(forward_name)

    forward_op = _define_op(operator, forward_name, run_forward, "bool training")
    forward_op.register_fake(allocate_outputs)
    backward_op = _define_op(operator, backward_name, run_backward, _BACKWARD_PARAMETERS)

    @backward_op.register_fake
    def allocate_gradients(*arguments: Any, source_hash: str = "") -> list[Tensor]:
        register_inductor_fallback(_get_overload(backward_name))
        return list(map(_make_call(operator, arguments[:-3]).allocate_gradient, arguments[-1].split()))

    _register_autograd(operator, forward_op, backward_op)
    if operator.uses_gemm:
        GEMM_OPS.append(_get_overload(forward_name))
    return _get_overload(forward_name)


def _unwrap_output(function: Callable[..., list[Tensor]]) -> Callable[..., Tensor]:
    """PyTorch cannot functionalize an op that both writes its inputs and returns a list."""
    return lambda *arguments, source_hash="": function(*arguments)[0]


def _get_overload(op_name: str) -> Any:
    return getattr(torch.ops.tileweld, op_name).default


def _define_op(operator: type[Operator], op_name: str, function: Callable[..., Any], extra_parameters: str) -> Any:
    """Define an op that takes `operator`'s tensors, options and autocast dtype, and then `extra_parameters`."""

    def format_parameter(field: Field[Any]) -> str:
        alias = f"({field.name}!)" if field.name in operator.mutated_inputs else ""
        return f"{_SCHEMA_TYPES[field.type]}{alias} {_SCHEMA_NAMES.get(field.name, field.name)}"

    autocast, *parameters = map(format_parameter, fields(operator))
    result = "Tensor" if operator.mutated_inputs else "Tensor[]"
    schema = f'({", ".join(parameters)}, {autocast}, {extra_parameters}, *, str source_hash="") -> {result}'
    return torch.library.custom_op(
        f"tileweld::{op_name}", function, mutates_args=operator.mutated_inputs, schema=schema
    )


def _make_call(operator: type[Operator], arguments: Sequence[Any]) -> Operator:
    """Construct `operator` from an op's arguments: (*tensors, *options, autocast), with lists for tuples."""
    values: list[Any] = [tuple(value) if isinstance(value, list) else value for value in arguments]
    return operator(values[-1], *values[:-1])


def _run_cached(
    runners: PlanCache,
    call: Operator,
    tensors: Sequence[Any],
    variant: bool | str,
    make_runner: Callable[[Operator, buckets.BucketKey | None], Runner],
) -> list[Tensor]:
    """Run `tensors` with a cached runner. `variant` is forward's `training` flag or backward's input names."""
    key = get_dispatch_key(tensors, (*call.get_options(), call.autocast, variant), call.uses_gemm)
    if (run := runners.get(key)) is not None:
        return list(run(*tensors))
    if reason := call.check_arguments() or call.check_environment():
        raise RuntimeError(f"tileweld::{call.name} does not support these arguments: {reason}")
    bucket_key = key and buckets.get_bucket_key(call.name, key, tensors[0].shape)
    run = bucket_key and buckets.find_runner(bucket_key)
    run = run or make_runner(call.with_tensors(get_layouts(call.get_tensors())), bucket_key)
    return list((run if key is None else runners.insert(key, run))(*tensors))


def _register_autograd(operator: type[Operator], forward_op: Any, backward_op: Any) -> None:
    # The options, `autocast` and `training` have no gradient.
    non_tensor_gradients = (None,) * (len(fields(operator)) - len(operator.tensor_names) + 1)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: list[Tensor]) -> None:
        call, ctx.training = _make_call(operator, inputs[:-1]), inputs[-1]
        tensors = call.get_tensors()
        metadata: list[Any] = [None if tensor is None else _TensorMetadata(tensor) for tensor in tensors]
        needs_grad = [tensor is not None and tensor.requires_grad for tensor in tensors]
        operator_backward = OperatorBackward(call.with_tensors(metadata), needs_grad, saves_all_inputs=not ctx.training)
        operator_backward.save_tensors(ctx, inputs, output)
        non_differentiable = [output[index] for index in operator_backward.non_differentiable_output_indices]
        ctx.mark_non_differentiable(*non_differentiable, *output[call.num_outputs :])
        if call.num_outputs > 1:
            ctx.set_materialize_grads(False)
            ctx.output_metadata = list(map(_TensorMetadata, output[: call.num_outputs]))

    def backward(ctx: Any, grad_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
        def call_backward_op(operator_backward: OperatorBackward, tensors: tuple[Any, ...]) -> Sequence[Tensor] | None:
            # A forward op that was traced without gradients saved no intermediates.
            if not ctx.training or are_functorch_transforms_active():
                return None
            call, names = operator_backward.call, " ".join(operator_backward.computed_names)
            grads, inputs, saved_intermediates = operator_backward.unpack_tensors(tensors)
            return backward_op(
                *inputs, *call.get_options(), call.autocast, grads, saved_intermediates, names, source_hash=SOURCE_HASH
            )

        operator_backward = ctx.operator_backward
        grad_outputs = grad_outputs[: operator_backward.num_outputs]
        if any(grad is None for grad in grad_outputs):
            gradients = operator_backward.compute_partial_gradients(
                grad_outputs, ctx.saved_tensors, ctx.output_metadata, call_backward_op
            )
        else:
            gradients = operator_backward.compute_gradients((*grad_outputs, *ctx.saved_tensors), call_backward_op)
        return *gradients, *non_tensor_gradients

    forward_op.register_autograd(backward, setup_context=setup_context)

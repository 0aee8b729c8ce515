"""The fused computations that rules are composed of. Each inlines unmodified children and calls the others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tileweld.compat.tracing import TRACEABLE_TENSOR_TYPES
from tileweld.ops.gated_activation import gated_activation
from tileweld.ops.gated_mlp import gated_mlp
from tileweld.ops.linear import linear
from tileweld.ops.linears import linears, linears_and_input
from tileweld.ops.mlp import mlp
from tileweld.ops.norm import Norm, normalize
from tileweld.patching.children import (
    LinearWeights,
    PostOp,
    get_compute_dtype,
    get_linear_weights,
    get_norm,
    identify_activation,
)
from tileweld.patching.matching.identification import identify_module


def apply_norm(module: Module | None, input: Tensor) -> Tensor:
    """Return `module(input)`, bypassing the overhead of `Module.__call__` for an unmodified LayerNorm."""
    if module is None:
        return input
    norm = get_norm(module, input)
    return normalize(input, norm) if norm is not None and norm.kind == "layer" else module(input)


def fuse_or_call_norm(module: Module | None, input: Tensor) -> tuple[Tensor, Norm | None]:
    """Return `(input, norm to fuse)`, or `(module(input), None)` if the norm cannot be fused."""
    if module is None:
        return input, None
    norm = get_norm(module, input)
    return (module(input), None) if norm is None else (input, norm)


def apply_norm_linears(
    input: Tensor, norm: Module | None, layers: Sequence[Module], residual: Tensor | None
) -> Sequence[Any]:
    """Return `layer(norm(input))` for each of two or three `layers`, followed by the residual to use from here on."""
    weights, biases = [], []
    for layer in layers:
        layer_weights = get_linear_weights(layer)
        if layer_weights is None:
            normalized = apply_norm(norm, input)
            return *(layer(normalized) for layer in layers), residual
        weights.append(layer_weights[0])
        biases.append(layer_weights[1])
    return _apply_fused_linears(input, norm, weights, biases, residual)


def _apply_fused_linears(
    input: Tensor,
    norm: Module | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    residual: Tensor | None,
) -> Sequence[Any]:
    input, fused_norm = fuse_or_call_norm(norm, input)
    if residual is input:
        # The operator also returns the residual, so its backward adds both input gradients without another kernel.
        return linears_and_input(input, weights, biases, fused_norm)
    return *linears(input, weights, biases, norm=fused_norm), residual


def project_heads(
    input: Tensor, norm: Module | None, layers: Sequence[Module], head_shape: tuple[int, int], residual: Tensor | None
) -> Sequence[Any]:
    """Return q, k and v of shape [batch, num_heads, length, head_dim], followed by the residual.

    `layers` is three projections or one packed projection. `head_shape` is `(num_heads, head_dim)`; one may be -1.
    """
    batch, length, _ = input.shape
    shape = batch, length, *head_shape
    if len(layers) == 3:
        q, k, v, residual = apply_norm_linears(input, norm, layers, residual)
    elif torch.is_grad_enabled() and (packed_weights := get_linear_weights(layers[0])) is not None:
        q, k, v, residual = project_packed_qkv(input, norm, packed_weights, residual)
    else:
        qkv = apply_norm_linear(input, norm, layers[0], None)
        return *qkv.view(batch, length, 3, *head_shape).permute(2, 0, 3, 1, 4).unbind(), residual
    return q.view(*shape).transpose(1, 2), k.view(*shape).transpose(1, 2), v.view(*shape).transpose(1, 2), residual


def project_packed_qkv(
    input: Tensor, norm: Module | None, packed_weights: LinearWeights, residual: Tensor | None
) -> Sequence[Any]:
    """Return q, k, v and the residual from a packed projection.

    The weight is split instead of the output, so backward concatenates three weight gradients, not the much larger
    gradients of q, k and v.
    """
    weight, bias = packed_weights
    # Splitting in storage order gives the concatenated gradient the parameter's layout.
    weights = weight.chunk(3) if weight.is_contiguous() else [chunk.T for chunk in weight.T.chunk(3, 1)]
    return _apply_fused_linears(input, norm, weights, (None,) * 3 if bias is None else bias.chunk(3), residual)


def apply_norm_linear(input: Tensor, norm: Module | None, layer: Module, activation: Any) -> Tensor:
    """Return `activation(layer(norm(input)))`."""
    weights = get_linear_weights(layer)
    activation_name = None if activation is None else identify_activation(activation)
    if weights is None:
        out, activation_name = layer(apply_norm(norm, input)), None
    else:
        input, fused_norm = fuse_or_call_norm(norm, input)
        out = linear(input, *weights, norm=fused_norm, activation=activation_name)
    return out if activation is None or activation_name is not None else activation(out)


def apply_linear_residual(input: Tensor, layer: Module, post_ops: Sequence[PostOp], residual: Tensor | None) -> Tensor:
    """Return `residual + post_ops(layer(input))`."""
    weights = get_linear_weights(layer)
    if weights is None:
        return add_residual(layer(input), post_ops, residual)
    if post_ops:
        weights, post_ops, residual = _fold_scale(input, weights, post_ops, residual)
    if post_ops:
        return add_residual(linear(input, *weights), post_ops, residual)
    return linear(input, *weights, residual=residual)


def apply_mlp(
    input: Tensor,
    norm: Module | None,
    layers: tuple[Module, Any, Module],
    hidden_ops: Sequence[PostOp],
    post_ops: Sequence[PostOp],
    residual: Tensor | None,
) -> Tensor:
    """Return `residual + post_ops(linear2(hidden_ops(activation(linear1(norm(input))))))`."""
    linear1, activation, linear2 = layers
    weights1, weights2 = get_linear_weights(linear1), get_linear_weights(linear2)
    activation_name = identify_activation(activation)
    if hidden_ops or weights1 is None or activation_name is None or weights2 is None:
        hidden = add_residual(apply_norm_linear(input, norm, linear1, activation), hidden_ops, None)
        return apply_linear_residual(hidden, linear2, post_ops, residual)
    input, fused_norm = fuse_or_call_norm(norm, input)
    if post_ops:
        weights2, post_ops, residual = _fold_scale(input, weights2, post_ops, residual)
    fused_residual = None if post_ops else residual
    out = mlp(input, *weights1, *weights2, norm=fused_norm, activation=activation_name, residual=fused_residual)
    return add_residual(out, post_ops, residual) if post_ops else out


def apply_gated_mlp(
    input: Tensor,
    norm: Module | None,
    layers: tuple[Module, Module, Any, Module],
    post_ops: Sequence[PostOp],
    residual: Tensor | None,
) -> Tensor:
    """Return `residual + post_ops(down(activation(gate(x)) * up(x)))` with `x = norm(input)`."""
    gate, up, activation, down = layers
    activation_name = identify_activation(activation)
    layer_weights = get_linear_weights(gate), get_linear_weights(up), get_linear_weights(down)
    weights_without_bias = [weights[0] for weights in layer_weights if weights is not None and weights[1] is None]
    if activation_name is None or len(weights_without_bias) < 3:
        gate_output, up_output, residual = apply_norm_linears(input, norm, (gate, up), residual)
        if activation_name is None:
            hidden = activation(gate_output) * up_output
        else:
            hidden = gated_activation(gate_output, up_output, activation_name)
        del gate_output, up_output  # frees them in inference
        return apply_linear_residual(hidden, down, post_ops, residual)
    input, fused_norm = fuse_or_call_norm(norm, input)
    fused_residual = None if post_ops else residual
    out = gated_mlp(input, *weights_without_bias, norm=fused_norm, activation=activation_name, residual=fused_residual)
    return add_residual(out, post_ops, residual) if post_ops else out


def add_residual(output: Tensor, post_ops: Sequence[PostOp], residual: Tensor | None) -> Tensor:
    """Return `residual + post_ops(output)` using PyTorch. A final scale or drop path is fused with the addition."""
    for position, post_op in enumerate(post_ops, 1):
        if residual is not None and position == len(post_ops):
            if isinstance(post_op, Tensor):
                return _add_scaled(residual, output, post_op)
            if identify_module(post_op) == "timm.DropPath":
                return _add_scaled(residual, output, post_op(output.new_ones(len(output), *[1] * (output.ndim - 1))))
        output = output * post_op if isinstance(post_op, Tensor) else post_op(output)
    return output if residual is None else residual + output


def _add_scaled(residual: Tensor, output: Tensor, scale: Tensor) -> Tensor:
    # Under CUDA autocast, addcmul raises an error for a 16-bit dtype other than the autocast dtype.
    if {residual.dtype, output.dtype, scale.dtype} <= {get_compute_dtype(output), torch.float32}:
        return torch.addcmul(residual, output, scale)
    return residual + output * scale


def _fold_scale(
    input: Tensor, weights: LinearWeights, post_ops: Sequence[PostOp], residual: Tensor | None
) -> tuple[LinearWeights, Sequence[PostOp], Tensor | None]:
    """Fold a leading layer scale into `weights`, if they have fewer elements than the layer's output."""
    (weight, bias), scale = weights, post_ops[0]
    if (
        not isinstance(scale, Tensor)
        or type(scale) not in TRACEABLE_TENSOR_TYPES
        or residual is None
        or (scale.shape, scale.dtype) != (weight.shape[:1], weight.dtype)
        or torch.compiler.is_exporting()  # the next comparison would constrain a dynamic size
        or input.numel() <= input.shape[-1] * weight.shape[1]
        or get_compute_dtype(input) == torch.float16  # scales are initialized near 1e-6 and would underflow
    ):
        return weights, post_ops, residual
    scaled_weights = weight * scale[:, None], None if bias is None else bias * scale
    return scaled_weights, post_ops[1:], residual.to(torch.promote_types(residual.dtype, scale.dtype))

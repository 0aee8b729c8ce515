"""The built-in epilogue ops: each device function, followed by the declaration of its arguments."""

import triton
import triton.language as tl

from tileweld.kernels.common.activations import Activation
from tileweld.kernels.epilogue.arguments import EpilogueOp, Kind


@triton.jit
def apply_linear(
    acc: "tl.tensor", bias: "tl.tensor | None", residual: "tl.tensor | None", activation: "Activation"
) -> "tuple":
    """Return (activation(acc + bias) + residual, acc + bias)."""
    if bias is not None:
        acc += bias
    out, _ = activation.function(acc, activation.precise)
    if residual is not None:
        out += residual
    return out, acc


LINEAR = EpilogueOp(
    "linear", apply_linear, {"bias": Kind.ROW_VECTOR, "residual": Kind.TILE, "preactivation": Kind.OUTPUT_TILE}
)


@triton.jit
def apply_activation_backward(
    grad_output: "tl.tensor", bias: "tl.tensor | None", preactivation: "tl.tensor", activation: "Activation"
) -> "tuple":
    """Return (the gradient of x, activation(x), the gradient again for its sums), where x = preactivation + bias."""
    if bias is not None:
        preactivation += bias
    activated, derivative = activation.function(preactivation, activation.precise)
    if activation.masks_gradient:
        grad_output = tl.where(preactivation <= 0.0, 0.0, grad_output)
    grad_input = grad_output * derivative
    return grad_input, activated, grad_input


ACTIVATION_BACKWARD = EpilogueOp(
    "activation_backward",
    apply_activation_backward,
    {
        "bias": Kind.ROW_VECTOR,
        "preactivation": Kind.TILE,
        "activated": Kind.OUTPUT_TILE,
        "column_sums": Kind.COLUMN_SUM,
    },
    required=("preactivation",),
    preserves_zeros=True,
)


@triton.jit
def apply_gated(gate: "tl.tensor", up: "tl.tensor", activation: "Activation") -> "tuple":
    """Return (activation(gate) * up, gate, up)."""
    return activation.function(gate, activation.precise)[0] * up, gate, up


GATED = EpilogueOp(
    "gated", apply_gated, {"up": Kind.TILE, "gate_out": Kind.OUTPUT_TILE, "up_out": Kind.OUTPUT_TILE}, required=("up",)
)


@triton.jit
def apply_gated_backward(
    grad_output: "tl.tensor", gate: "tl.tensor", up: "tl.tensor", activation: "Activation"
) -> "tuple":
    """Return (the gradient of gate, the gradient of up, activation(gate) * up)."""
    gate_grad, activated, _ = apply_activation_backward(grad_output * up, None, gate, activation)
    return gate_grad, grad_output * activated, activated * up


GATED_BACKWARD = EpilogueOp(
    "gated_backward",
    apply_gated_backward,
    {"gate": Kind.TILE, "up": Kind.TILE, "up_grad": Kind.OUTPUT_TILE, "gated": Kind.OUTPUT_TILE},
    required=("gate", "up"),
)


@triton.jit
def apply_scale(acc: "tl.tensor", scale: "tl.tensor", activation: "Activation") -> "tuple":
    """Return (acc * scale,). A zero, such as an ignored token's gradient, stays zero even if `scale` is infinite."""
    return (tl.where(acc == 0.0, 0.0, acc * scale),)


SCALE = EpilogueOp("scale", apply_scale, {"scale": Kind.SCALAR}, required=("scale",))


@triton.jit
def apply_sum(acc: "tl.tensor", activation: "Activation") -> "tuple":
    return acc, acc


SUM = EpilogueOp("sum", apply_sum, {"column_sums": Kind.COLUMN_SUM}, preserves_zeros=True)

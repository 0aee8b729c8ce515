"""Activation functions with their derivatives, for every epilogue.

Each takes a float32 tile and returns (value, derivative); the compiler removes whichever is unused.
PRECISE is true if the result is stored as float32, and false if it is rounded to 16 bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


@triton.jit
def exp(x: "tl.tensor") -> "tl.tensor":
    """Faster than tl.exp."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def tanh(x: "tl.tensor") -> "tuple":
    """Return (value, derivative) to float32 accuracy, for soft-capping. Near 0, a polynomial avoids cancellation."""
    square = x * x
    polynomial = -0.05380612486 + square * (0.02087700786 + square * -0.005995491593)
    near_zero = x + x * square * (-0.3333330569 + square * (0.1333216191 + square * polynomial))
    tail = 2.0 / (1.0 + exp(2.0 * tl.abs(x)))
    return tl.where(square < 0.36, near_zero, tl.where(x < 0.0, tail - 1.0, 1.0 - tail)), tail * (2.0 - tail)


@triton.jit
def _sigmoid(x: "tl.tensor", PRECISE: tl.constexpr) -> "tuple":
    if PRECISE:
        small = exp(-tl.abs(x))
        large = 1.0 / (1.0 + small)
        small *= large
        value = tl.where(x > 0.0, large, small)
        derivative = large * small  # value * (1 - value) would lose digits to cancellation
    else:
        # A squared rsqrt is two instructions, and a division is six.
        root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
        value = root * root
        derivative = value - value * value
    return value, derivative


@triton.jit
def identity(x: "tl.tensor", PRECISE: tl.constexpr) -> "tuple":
    return x, 1.0


@triton.jit
def gelu(x: "tl.tensor", PRECISE: tl.constexpr) -> "tuple":
    """x Φ(x), with derivative Φ(x) + x φ(x)."""
    if PRECISE:
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        # A minimax fit of log2 Φ(-t), at a third of erf's cost. Φ has an absolute error below 1e-5, and a relative
        # error below 3e-5 for |x| < 3. The polynomial tends to -inf, so large inputs need no clamp.
        t = tl.abs(x)
        polynomial = -0.05111182192 + t * (0.006760569971 + t * -0.0004256990336)
        tail = tl.exp2(-1.0 + t * (-1.150746178 + t * (-0.4605327990 + t * polynomial)))
        cdf = tl.where(x > 0.0, 1.0 - tail, tail)
    return x * cdf, cdf + x * 0.3989422804014327 * tl.exp2(x * x * -0.7213475204444817)


@triton.jit
def gelu_tanh(x: "tl.tensor", PRECISE: tl.constexpr) -> "tuple":
    """x (1 + tanh u) / 2 = x sigmoid(2u), with u = sqrt(2 / π) (x + 0.044715 x³)."""
    square = x * x
    sigmoid, derivative = _sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * square), PRECISE)
    return x * sigmoid, sigmoid + x * derivative * (1.5957691216057308 + 0.21406444881780076 * square)


@triton.jit
def quick_gelu(x: "tl.tensor", PRECISE: tl.constexpr) -> "tuple":
    sigmoid, derivative = _sigmoid(1.702 * x, PRECISE)
    return x * sigmoid, sigmoid + 1.702 * x * derivative


@triton.jit
def silu(x: "tl.tensor", PRECISE: tl.constexpr) -> "tuple":
    sigmoid, derivative = _sigmoid(x, PRECISE)
    return x * sigmoid, sigmoid + x * derivative


@triton.jit
def relu(x: "tl.tensor", PRECISE: tl.constexpr) -> "tuple":
    return tl.where(x <= 0.0, 0.0, x), tl.where(x <= 0.0, 0.0, 1.0)


@triton.jit
def relu_squared(x: "tl.tensor", PRECISE: tl.constexpr) -> "tuple":
    positive = tl.where(x <= 0.0, 0.0, x)
    return positive * positive, 2.0 * positive


class Activation(NamedTuple):
    """An activation as a constant kernel argument."""

    function: Any
    # Backward gives a zero gradient where the input is not positive, even if the output's gradient is infinite or NaN,
    # as PyTorch's ReLU does.
    masks_gradient: bool = False
    precise: bool = False


_ACTIVATIONS = {
    None: Activation(identity),
    "gelu": Activation(gelu),
    "gelu_tanh": Activation(gelu_tanh),
    "quick_gelu": Activation(quick_gelu),
    "silu": Activation(silu),
    "relu": Activation(relu, masks_gradient=True),
    "relu_squared": Activation(relu_squared, masks_gradient=True),
}


def get_activation(name: str | None, dtype: torch.dtype = torch.float32) -> Activation:
    """Return the activation `name` of `reference.ACTIVATIONS`, or the identity, with the accuracy of `dtype`."""
    return _ACTIVATIONS[name]._replace(precise=dtype == torch.float32)

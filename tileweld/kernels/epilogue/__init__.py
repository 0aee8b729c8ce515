"""Epilogues: the elementwise work and the sums between a tile's accumulation, or its load, and its store.

An op is a device function and a declaration of its arguments, as in ops.py. The pointwise kernel and every GEMM
kernel load and store those arguments by kind, so a new op needs no change to a kernel.
"""

from torch import Tensor

from tileweld.kernels.epilogue import ops
from tileweld.kernels.epilogue.arguments import SECOND_ACCUMULATOR, Epilogue, EpilogueOp, Kind

__all__ = [
    "SECOND_ACCUMULATOR",
    "Epilogue",
    "EpilogueOp",
    "Kind",
    "bind_column_sums",
    "make_activation_backward_epilogue",
    "make_gated_backward_epilogue",
    "make_gated_epilogue",
    "make_linear_epilogue",
    "make_scale_epilogue",
]


def make_linear_epilogue(
    activation: str | None = None,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    preactivation: Tensor | None = None,
) -> Epilogue:
    """out = activation(acc + bias) + residual. `preactivation` receives acc + bias."""
    return Epilogue(ops.LINEAR, activation, bias=bias, residual=residual, preactivation=preactivation)


def make_activation_backward_epilogue(
    activation: str | None, *, preactivation: Tensor, bias: Tensor | None = None, activated: Tensor | None = None
) -> Epilogue:
    """out = acc * activation'(preactivation + bias). `activated` receives the activation's value."""
    return Epilogue(ops.ACTIVATION_BACKWARD, activation, bias=bias, preactivation=preactivation, activated=activated)


def make_gated_epilogue(
    activation: str | None, *, up: Tensor | None = None, gate_out: Tensor | None = None, up_out: Tensor | None = None
) -> Epilogue:
    """out = activation(acc) * up. Without `up`, that factor is the accumulator of the GEMM's `b_up`."""
    return Epilogue(
        ops.GATED, activation, up=SECOND_ACCUMULATOR if up is None else up, gate_out=gate_out, up_out=up_out
    )


def make_gated_backward_epilogue(
    activation: str | None, *, gate: Tensor, up: Tensor, up_grad: Tensor | None, gated: Tensor | None = None
) -> Epilogue:
    """out is the gradient of `gate`, where acc is the output's. `gated` receives activation(gate) * up."""
    return Epilogue(ops.GATED_BACKWARD, activation, gate=gate, up=up, up_grad=up_grad, gated=gated)


def make_scale_epilogue(scale: Tensor) -> Epilogue:
    """out = acc * scale, for a tensor of one element."""
    return Epilogue(ops.SCALE, scale=scale)


def bind_column_sums(epilogue: Epilogue | None, column_sums: Tensor | None) -> Epilogue:
    """Return `epilogue`, by default the identity, with its argument `column_sums` bound unless that is None."""
    if column_sums is None:
        return epilogue or make_linear_epilogue()
    return (epilogue or Epilogue(ops.SUM)).bind(column_sums=column_sums)

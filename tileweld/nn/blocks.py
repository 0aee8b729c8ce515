"""Fused blocks. Their children are `torch.nn` modules, so parameters keep their usual names."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import Module

from tileweld import reference
from tileweld.nn import submodules
from tileweld.nn.submodules import LINEAR_TYPES, is_unmodified
from tileweld.ops.gated_activation import gated_activation
from tileweld.ops.gated_mlp import gated_mlp
from tileweld.ops.linear import linear
from tileweld.ops.mlp import mlp


def _apply_linear(
    layer: Module, input: Tensor, norm: Module | None, activation: str | None, residual: Tensor | None = None
) -> Tensor:
    """Return `activation(layer(norm(input))) + residual`. Modified children are called, and the rest is fused."""
    if is_unmodified(layer, LINEAR_TYPES):
        input, fused_norm = submodules.fuse_or_call_norm(norm, input)
        return linear(input, layer.weight, layer.bias, norm=fused_norm, activation=activation, residual=residual)  # type: ignore[arg-type]
    out = reference.apply_activation(layer(input if norm is None else norm(input)), activation)
    return out if residual is None else out + residual


class _NormLinear(Module):
    norm_kind: ClassVar[str]
    norm: Module
    linear: Module

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        eps: float | None = None,
        activation: str | Module | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`eps` defaults to that of the `torch.nn` norm."""
        super().__init__()
        self.norm = submodules.make_norm(self.norm_kind, in_features, eps, device, dtype)
        self.linear = torch.nn.Linear(in_features, out_features, bias, device, dtype)
        self.activation = submodules.get_activation_name(activation)

    @classmethod
    def from_modules(cls, norm: Module, linear: Module, activation: str | Module | None = None) -> Self:
        """Build a block that shares the given modules, including their parameters."""
        submodules.require_type("norm", norm, submodules.NORM_TYPE_BY_KIND[cls.norm_kind])
        submodules.require_type("linear", linear, torch.nn.Linear)
        block = cls(1, 1, activation=activation, device="meta")
        block.norm, block.linear, block.training = norm, linear, linear.training
        return block

    def forward(self, input: Tensor) -> Tensor:
        return _apply_linear(self.linear, input, self.norm, self.activation)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class LayerNormLinear(_NormLinear):
    """`activation(linear(norm(input)))`, with the children `norm` (a LayerNorm) and `linear`."""

    norm_kind = "layer"


class RMSNormLinear(_NormLinear):
    """`activation(linear(norm(input)))`, with the children `norm` (an RMSNorm) and `linear`."""

    norm_kind = "rms"


class _FeedForward(Module):
    norm: Module | None
    activation: str | None
    residual: bool
    recompute: bool

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, residual={self.residual}, recompute={self.recompute}"


class MLP(_FeedForward):
    """`linear2(activation(linear1(norm(input))))`, plus the input if `residual` is true. `norm` may be None."""

    linear1: Module
    linear2: Module

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        bias: bool = True,
        *,
        norm: str | None = None,
        eps: float | None = None,
        activation: str | Module | None = "gelu",
        residual: bool = False,
        recompute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`hidden_features` defaults to `4 * in_features`. `norm` is "layer", "rms" or None."""
        super().__init__()
        hidden_features = 4 * in_features if hidden_features is None else hidden_features
        out_features = in_features if out_features is None else out_features
        self.norm = None if norm is None else submodules.make_norm(norm, in_features, eps, device, dtype)
        self.linear1 = torch.nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.linear2 = torch.nn.Linear(hidden_features, out_features, bias, device, dtype)
        self.activation, self.residual, self.recompute = submodules.get_activation_name(activation), residual, recompute

    @classmethod
    def from_modules(
        cls,
        linear1: Module,
        linear2: Module,
        *,
        norm: Module | None = None,
        activation: str | Module | None = "gelu",
        residual: bool = False,
        recompute: bool = False,
    ) -> "MLP":
        """Build a block that shares the given modules, including their parameters."""
        submodules.require_type("linear1", linear1, torch.nn.Linear)
        submodules.require_type("linear2", linear2, torch.nn.Linear)
        submodules.require_norm(norm)
        block = cls(1, activation=activation, residual=residual, recompute=recompute, device="meta")
        block.norm, block.linear1, block.linear2, block.training = norm, linear1, linear2, linear1.training
        return block

    def forward(self, input: Tensor) -> Tensor:
        linear1, linear2, residual = self.linear1, self.linear2, input if self.residual else None
        if not (is_unmodified(linear1, LINEAR_TYPES) and is_unmodified(linear2, LINEAR_TYPES)):
            hidden = _apply_linear(linear1, input, self.norm, self.activation)
            return _apply_linear(linear2, hidden, None, None, residual)
        input, norm = submodules.fuse_or_call_norm(self.norm, input)
        weights = linear1.weight, linear1.bias, linear2.weight, linear2.bias
        return mlp(input, *weights, norm=norm, activation=self.activation, residual=residual, recompute=self.recompute)  # type: ignore[arg-type]


class GatedMLP(_FeedForward):
    """`down(activation(gate(x)) * up(x))` with `x = norm(input)`, plus the input if `residual` is true. No biases."""

    gate: Module
    up: Module
    down: Module

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        norm: str | None = None,
        eps: float | None = None,
        activation: str | Module | None = "silu",
        residual: bool = False,
        recompute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.norm = None if norm is None else submodules.make_norm(norm, in_features, eps, device, dtype)
        self.gate, self.up = (torch.nn.Linear(in_features, hidden_features, False, device, dtype) for _ in range(2))
        out_features = in_features if out_features is None else out_features
        self.down = torch.nn.Linear(hidden_features, out_features, False, device, dtype)
        self.activation, self.residual, self.recompute = submodules.get_activation_name(activation), residual, recompute

    @classmethod
    def from_modules(
        cls,
        gate: Module,
        up: Module,
        down: Module,
        *,
        norm: Module | None = None,
        activation: str | Module | None = "silu",
        residual: bool = False,
        recompute: bool = False,
    ) -> "GatedMLP":
        """Build a block that shares the given modules, including their parameters."""
        for name, layer in (("gate", gate), ("up", up), ("down", down)):
            submodules.require_type(name, layer, torch.nn.Linear)
        submodules.require_norm(norm)
        # A placeholder norm is registered first, so that the parameter order is the constructor's.
        norm_kind = None if norm is None else "rms"
        block = cls(1, 1, norm=norm_kind, activation=activation, residual=residual, recompute=recompute, device="meta")
        block.norm, block.gate, block.up, block.down, block.training = norm, gate, up, down, gate.training
        return block

    def forward(self, input: Tensor) -> Tensor:
        layers, residual = (self.gate, self.up, self.down), input if self.residual else None
        if not all(is_unmodified(layer, LINEAR_TYPES) and layer.bias is None for layer in layers):
            normalized = input if self.norm is None else self.norm(input)
            gate, up = (_apply_linear(layer, normalized, None, None) for layer in layers[:2])
            return _apply_linear(self.down, gated_activation(gate, up, self.activation), None, None, residual)
        input, norm = submodules.fuse_or_call_norm(self.norm, input)
        weights: Any = [layer.weight for layer in layers]
        return gated_mlp(
            input, *weights, norm=norm, activation=self.activation, residual=residual, recompute=self.recompute
        )

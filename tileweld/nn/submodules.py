"""Builds, validates and reads the submodules of a fused block, without bypassing a user's changes to them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tileweld import reference
from tileweld.compat.modules import has_global_hooks, has_no_hooks
from tileweld.nn import drop_ins
from tileweld.nn.instance_method import InstanceMethod
from tileweld.ops.norm import Norm

_LAYER_NORM_TYPES = (torch.nn.LayerNorm, drop_ins.LayerNorm)
_RMS_NORM_TYPES = (torch.nn.RMSNorm, drop_ins.RMSNorm)
LINEAR_TYPES = (torch.nn.Linear, drop_ins.Linear)
_NORM_TYPES = _LAYER_NORM_TYPES + _RMS_NORM_TYPES
NORM_TYPE_BY_KIND: dict[str, Any] = {"layer": torch.nn.LayerNorm, "rms": torch.nn.RMSNorm}


def overrides_forward(module: Module) -> bool:
    """Return whether the instance has its own `forward`, other than the equivalent one that `patch` attaches."""
    return "forward" in module.__dict__ and type(module.__dict__["forward"]) is not InstanceMethod


def is_unmodified(module: Module, types: tuple[type, ...]) -> bool:
    """Return whether `module` has exactly one of `types`, and a call would run no hook or instance `forward`.

    Only then can a kernel read its parameters instead. Adapters and parametrizations change the type.
    """
    return (
        type(module) in types
        and has_no_hooks(module)
        and not ("forward" in module.__dict__ and overrides_forward(module))
        and not has_global_hooks()
    )


def fuse_or_call_norm(module: Module | None, input: Tensor) -> tuple[Tensor, Norm | None]:
    """Return `(input, norm to fuse)`, or `(module(input), None)` if the norm cannot be fused."""
    if module is None:
        return input, None
    if not is_unmodified(module, _NORM_TYPES) or input.is_nested or module.normalized_shape != input.shape[-1:]:
        return module(input), None
    kind = "layer" if type(module) in _LAYER_NORM_TYPES else "rms"
    return input, Norm(module.weight, module.bias if kind == "layer" else None, kind, module.eps, 0.0)  # type: ignore[arg-type]


def make_norm(kind: str, num_features: int, eps: float | None, device: Any, dtype: torch.dtype | None) -> Module:
    if kind not in NORM_TYPE_BY_KIND:
        raise ValueError(f"norm must be None, 'layer' or 'rms', not {kind!r}")
    return NORM_TYPE_BY_KIND[kind](num_features, device=device, dtype=dtype, **({} if eps is None else {"eps": eps}))


def get_activation_name(activation: str | Module | None) -> str | None:
    """Return the operators' name for an activation that is given as a string or a `torch.nn` module."""
    # Compare exact types, because a subclass may compute another function.
    is_gelu = type(activation) is torch.nn.GELU or type(activation) is drop_ins.GELU
    if is_gelu and (name := reference.GELU_BY_APPROXIMATE.get(activation.approximate)):  # type: ignore[union-attr, arg-type]
        return name
    name = {torch.nn.ReLU: "relu", torch.nn.SiLU: "silu", torch.nn.Identity: None}.get(type(activation), activation)  # type: ignore[arg-type]
    reference.check_activation(name)
    return name  # type: ignore[return-value]


def require_type(name: str, module: Module, expected_type: type[Module]) -> None:
    if not isinstance(module, expected_type):
        raise TypeError(f"{name} must be a torch.nn.{expected_type.__name__}, not a {type(module).__name__}")


def require_norm(norm: Module | None) -> None:
    if norm is not None:
        require_type("norm", norm, Module)

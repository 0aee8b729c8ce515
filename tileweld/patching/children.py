"""Reads the children of a block. The readers return None for a child that cannot be inlined and must be called."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from tileweld.compat.modules import PARAMETERS_KEY, SUBMODULES_KEY
from tileweld.compat.tracing import TRACEABLE_TENSOR_TYPES
from tileweld.dispatch.key import get_autocast_dtype
from tileweld.nn import submodules
from tileweld.ops.norm import Norm
from tileweld.patching.matching.identification import identify_module

type LinearWeights = tuple[Tensor, Tensor | None]  # (weight of shape [out_features, in_features], bias)
type NormSpec = tuple[str, str, float]  # (kind, name of the eps attribute, weight offset)
PostOp = Module | Tensor  # follows a sublayer's last linear layer: a module to call, or a per-feature scale

NORM_SPECS: dict[str | None, NormSpec] = {
    "nn.LayerNorm": ("layer", "eps", 0.0),
    "nn.RMSNorm": ("rms", "eps", 0.0),
    "timm.LayerNorm": ("layer", "eps", 0.0),
    "LlamaRMSNorm": ("rms", "variance_epsilon", 0.0),
    "GemmaRMSNorm": ("rms", "eps", 1.0),
}
_ACTIVATION_BY_CODE_NAME: dict[str | None, str] = {
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
    "SiLUActivation": "silu",
    "ReLUSquaredActivation": "relu_squared",
    "timm.GELU": "gelu",
    "timm.GELUTanh": "gelu_tanh",
}
_ACTIVATION_FUNCTIONS = ((F.gelu, "gelu"), (F.relu, "relu"), (F.silu, "silu"))


def get_child(module: Module, name: str) -> Any:
    """Like `getattr`, but ten times faster for a submodule."""
    children = module.__dict__[SUBMODULES_KEY]
    return children[name] if name in children else getattr(module, name)


def get_parameters(module: Module) -> tuple[Any, Any] | None:
    """Return `(weight, bias)`, or None if either is a tensor subclass (quantized, sharded) or no longer a parameter."""
    state = module.__dict__
    parameters = state[PARAMETERS_KEY]
    if "weight" not in parameters or "bias" in state or "parametrizations" in state[SUBMODULES_KEY]:
        return None
    weight, bias = parameters["weight"], parameters.get("bias")
    if (weight is None or type(weight) in TRACEABLE_TENSOR_TYPES) and (
        bias is None or type(bias) in TRACEABLE_TENSOR_TYPES
    ):
        return weight, bias
    return None


def get_linear_weights(layer: Any) -> LinearWeights | None:
    code_name = identify_module(layer)
    if code_name == "nn.Linear":
        return get_parameters(layer)
    if code_name == "Conv1D" and (parameters := get_parameters(layer)) is not None:
        return parameters[0].T, parameters[1]
    return None


def read_norm(module: Any, spec: NormSpec, input: Tensor) -> Norm | None:
    """Return the arguments of a norm module, or None unless it normalizes exactly the last dimension of `input`."""
    parameters, state = get_parameters(module), module.__dict__
    if parameters is None or input.is_nested or state.get("_fast_norm"):  # timm's fast norm autocasts differently
        return None
    weight, bias = parameters
    if (state["normalized_shape"] if weight is None else weight.shape) != input.shape[-1:]:
        return None
    kind, eps_attribute, weight_offset = spec
    return Norm(weight, bias if kind == "layer" else None, kind, getattr(module, eps_attribute), weight_offset)


def get_norm(module: Any, input: Tensor) -> Norm | None:
    spec = NORM_SPECS.get(identify_module(module))
    return None if spec is None else read_norm(module, spec, input)


def identify_activation(activation: Any) -> str | None:
    """Return the operators' name for an activation module or function, or None."""
    code_name = identify_module(activation)
    if code_name in ("nn.GELU", "nn.ReLU", "nn.SiLU"):
        return submodules.get_activation_name(activation)
    if code_name in _ACTIVATION_BY_CODE_NAME:
        return _ACTIVATION_BY_CODE_NAME[code_name]
    function = activation.act if code_name == "GELUActivation" else activation  # it only calls `act`
    if isinstance(function, functools.partial):
        is_tanh = function.func is F.gelu and function.keywords == {"approximate": "tanh"}
        return "gelu_tanh" if is_tanh else None
    for known_function, name in _ACTIVATION_FUNCTIONS:
        if function is known_function:
            return name
    return None


def is_identity(module: Any) -> bool:
    """Return whether calling `module` in its current mode would return its input unchanged."""
    code_name = identify_module(module)
    if code_name == "nn.Dropout":
        return not (module.training and module.p)
    if code_name == "timm.DropPath":
        return not (module.training and module.drop_prob)
    return code_name == "nn.Identity"


def get_post_ops(block: Module, names: tuple[str, ...], later_ops: Sequence[PostOp] = ()) -> list[PostOp]:
    """Return the children in `names` that are not identities, followed by `later_ops`."""
    post_ops: list[PostOp] = []
    for name in names:
        module = get_child(block, name)
        if not is_identity(module):
            is_scale = identify_module(module) == "timm.LayerScale" and not module.inplace
            post_ops.append(module.gamma if is_scale else module)
    post_ops += later_ops
    return post_ops


def get_compute_dtype(input: Tensor) -> torch.dtype:
    return get_autocast_dtype(input) or input.dtype

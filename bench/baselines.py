"""Liger, QuACK and cut-cross-entropy (CCE). Each is imported on first use, so that all are optional."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

RMS_EPS = 1e-6


@functools.cache
def _import_symbol(path: str) -> Any:
    module, name = path.split(":")
    if module in ("quack.linear", "quack.mlp", "quack.linear_cross_entropy"):
        _patch_quack_cache_key()
    return getattr(importlib.import_module(module), name)


@functools.cache
def _patch_quack_cache_key() -> None:
    """QuACK 0.6.5 raises TypeError for the cache key of a CuTe DSL 4.8 object, which its type name identifies."""
    identity: Any = importlib.import_module("quack.gemm_runtime.identity")
    get_original_key = identity.semantic_value_key

    def get_key(value: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return get_original_key(value, *args, **kwargs)
        except TypeError:
            return "object", type(value).__qualname__, getattr(value, "__name__", "")

    identity.semantic_value_key = get_key


def _get_liger_function(name: str) -> Any:
    return _import_symbol(f"liger_kernel.transformers.functional:liger_{name}")


def liger_softmax(x: Tensor) -> Tensor:
    return _get_liger_function("softmax")(x)


def liger_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _get_liger_function("layer_norm")(x, weight, bias, 1e-5)


def liger_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return _get_liger_function("rms_norm")(x, weight, RMS_EPS)


def liger_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _get_liger_function("fused_add_rms_norm")(x, residual, weight, RMS_EPS)


def liger_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _get_liger_function("swiglu")(gate, up)


def liger_gated_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(liger_swiglu(F.linear(x, gate), F.linear(x, up)), down)


def liger_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _get_liger_function("rope")(q, k, cos, sin)


def liger_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return _get_liger_function("cross_entropy")(logits, target)


def liger_linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return _get_liger_function("fused_linear_cross_entropy")(x, weight, target)


def quack_softmax(x: Tensor) -> Tensor:
    return _import_symbol("quack:softmax")(x)


def quack_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return _import_symbol("quack:rmsnorm")(x, weight, eps=RMS_EPS)


def quack_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _import_symbol("quack:rmsnorm")(x, weight, residual=residual, eps=RMS_EPS, prenorm=True)


def quack_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    rotate, half_dim = _import_symbol("quack.rotary:apply_rotary_emb"), cos.shape[-1] // 2
    return tuple(rotate(x.transpose(1, 2), cos[0, :, :half_dim], sin[0, :, :half_dim]).transpose(1, 2) for x in (q, k))


def quack_linear(x: Tensor, weight: Tensor) -> Tensor:
    return _import_symbol("quack.linear:linear_func")(x, weight, tuned=False)


def quack_linear_gelu_tanh(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    function = _import_symbol("quack.linear:linear_act_func")
    return function(x, weight, "gelu_tanh_approx", bias, store_preact=torch.is_grad_enabled(), tuned=False)[1]


class QuackGatedMLP:
    """QuACK takes gate and up as one weight with interleaved rows. `pack_inputs` builds it outside the timed call."""

    def __init__(self, recompute: bool) -> None:
        self.recompute = recompute

    def __call__(self, x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return _import_symbol("quack.mlp:mlp_func")(x, gate_up, down, "swiglu", tuned=False, recompute=self.recompute)

    @staticmethod
    def pack_inputs(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> list[Tensor]:
        return [x, torch.stack((gate, up), 1).flatten(0, 1).detach().requires_grad_(gate.requires_grad), down]

    @staticmethod
    def unpack_grads(grad_x: Tensor, grad_gate_up: Tensor, grad_down: Tensor) -> list[Tensor]:
        return [grad_x, grad_gate_up[::2], grad_gate_up[1::2], grad_down]


def quack_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return _import_symbol("quack:cross_entropy")(logits, target)


def quack_linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return _import_symbol("quack.linear_cross_entropy:chunked_linear_cross_entropy")(x, weight, target, tuned=False)


def cce_linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return _import_symbol("cut_cross_entropy:linear_cross_entropy")(x, weight, target)


def compile_static(function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, fullgraph=True, mode=mode)

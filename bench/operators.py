"""A `make_*_case` function for each operator, with its eager and third-party baselines. GEMM sizes are M×K×N."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tileweld as tw
from bench import baselines
from bench.baselines import RMS_EPS
from bench.case import BenchCase


def _label_sizes(dims: str, *sizes: int) -> dict[str, int]:
    return dict(zip(dims, sizes, strict=True))


def _make_drop_in_factories(name: str, *arguments: Any, **options: Any) -> dict[str, Any]:
    return {
        "tileweld": lambda: getattr(tw.nn, name)(*arguments, **options),
        "eager": lambda: getattr(torch.nn, name)(*arguments, **options),
    }


def _make_fused_factories(name: str, *arguments: Any, **options: Any) -> dict[str, Any]:
    return {"tileweld": _make_drop_in_factories(name, *arguments, **options)["tileweld"]}


def compute_gelu_op_by_op(x: Tensor, bias: Tensor) -> Tensor:
    x = x + bias
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, RMS_EPS)


def make_gelu_case(m: int, width: int) -> BenchCase:
    case = BenchCase("GELU", _label_sizes("MN", m, width), "MN", tw.gelu, F.gelu)
    return replace(case, module_factories=_make_drop_in_factories("GELU"))


def make_bias_gelu_case(m: int, width: int, approximate: str = "none") -> BenchCase:
    return BenchCase(
        "bias+GELU" if approximate == "none" else "bias+tanh GELU",
        _label_sizes("MN", m, width),
        "MN N",
        lambda x, bias: tw.gelu(x, bias, approximate=approximate),
        lambda x, bias: F.gelu(x + bias, approximate=approximate),
    )


def make_gated_activation_case(m: int, width: int) -> BenchCase:
    def run_eager(gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    extra_baselines = {"Liger": baselines.liger_swiglu}
    return BenchCase(
        "gated activation", _label_sizes("MN", m, width), "MN MN", tw.gated_activation, run_eager, extra_baselines
    )


def make_softmax_case(m: int, width: int) -> BenchCase:
    return BenchCase(
        "softmax",
        _label_sizes("MN", m, width),
        "MN",
        tw.softmax,
        lambda x: torch.softmax(x, -1),
        {"Liger": baselines.liger_softmax, "QuACK": baselines.quack_softmax},
        _make_drop_in_factories("Softmax", -1),
    )


def make_log_softmax_case(m: int, width: int) -> BenchCase:
    case = BenchCase(
        "log-softmax", _label_sizes("MN", m, width), "MN", tw.log_softmax, lambda x: torch.log_softmax(x, -1)
    )
    return replace(case, module_factories=_make_drop_in_factories("LogSoftmax", -1))


def make_causal_softmax_case(batch_size: int, m: int, n: int) -> BenchCase:
    def run_eager(x: Tensor) -> Tensor:
        causal_mask = torch.ones(m, n, dtype=torch.bool, device=x.device).triu(1 + n - m)
        return torch.softmax((x * 0.125).masked_fill(causal_mask, -torch.inf), -1)

    def run_tileweld(x: Tensor) -> Tensor:
        return tw.softmax(x, scale=0.125, causal=True)

    return BenchCase("scaled causal softmax", _label_sizes("BMN", batch_size, m, n), "BMN", run_tileweld, run_eager)


def make_layer_norm_case(m: int, width: int) -> BenchCase:
    def run_tileweld(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return tw.layer_norm(x, x.shape[-1:], weight, bias)

    extra_baselines = {"Liger": baselines.liger_layer_norm}
    module_factories = _make_drop_in_factories("LayerNorm", width)
    return BenchCase(
        "LayerNorm",
        _label_sizes("MN", m, width),
        "MN N N",
        run_tileweld,
        _layer_norm,
        extra_baselines,
        module_factories,
    )


def make_rms_norm_case(m: int, width: int) -> BenchCase:
    def run_tileweld(x: Tensor, weight: Tensor) -> Tensor:
        return tw.rms_norm(x, x.shape[-1:], weight, RMS_EPS)

    extra_baselines = {"Liger": baselines.liger_rms_norm, "QuACK": baselines.quack_rms_norm}
    module_factories = _make_drop_in_factories("RMSNorm", width, RMS_EPS)
    return BenchCase(
        "RMSNorm", _label_sizes("MN", m, width), "MN N", run_tileweld, _rms_norm, extra_baselines, module_factories
    )


def make_add_norm_case(m: int, width: int) -> BenchCase:
    def run_eager(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        new_residual = x + residual
        return _rms_norm(new_residual, weight), new_residual

    def run_tileweld(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return tw.add_norm(x, residual, tw.Norm.rms(weight, RMS_EPS))

    extra_baselines = {"Liger": baselines.liger_add_rms_norm, "QuACK": baselines.quack_add_rms_norm}
    return BenchCase("add+RMSNorm", _label_sizes("MN", m, width), "MN MN N", run_tileweld, run_eager, extra_baselines)


def make_rope_case(batch_size: int, length: int, num_heads: int, num_kv_heads: int, head_dim: int) -> BenchCase:
    def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]

    return BenchCase(
        "RoPE",
        _label_sizes("BTHGD", batch_size, length, num_heads, num_kv_heads, head_dim),
        "BTHD:heads BTGD:heads TD:cos TD:sin",
        tw.rope,
        lambda q, k, cos, sin: (apply_rotary(q, cos, sin), apply_rotary(k, cos, sin)),
        {"Liger": baselines.liger_rope, "QuACK": baselines.quack_rope},
    )


def make_matmul_case(*sizes: int) -> BenchCase:
    return BenchCase("matmul", _label_sizes("MKN", *sizes), "MK KN", tw.matmul, torch.matmul)


def make_batched_matmul_case(*sizes: int) -> BenchCase:
    return BenchCase("batched matmul", _label_sizes("BMKN", *sizes), "BMK BKN", tw.matmul, torch.matmul)


def make_linear_case(*sizes: int) -> BenchCase:
    return BenchCase(
        "linear", _label_sizes("MKN", *sizes), "MK NK", tw.linear, F.linear, {"QuACK": baselines.quack_linear}
    )


def make_linear_bias_case(m: int, k: int, n: int) -> BenchCase:
    module_factories = _make_drop_in_factories("Linear", k, n)
    return BenchCase("linear+bias", _label_sizes("MKN", m, k, n), "MK NK N", tw.linear, F.linear, {}, module_factories)


def make_linear_gelu_case(*sizes: int) -> BenchCase:
    return BenchCase(
        "linear+tanh GELU",
        _label_sizes("MKN", *sizes),
        "MK NK N",
        lambda x, weight, bias: tw.linear(x, weight, bias, activation="gelu_tanh"),
        lambda x, weight, bias: F.gelu(F.linear(x, weight, bias), approximate="tanh"),
        {"QuACK": baselines.quack_linear_gelu_tanh},
    )


def make_norm_linear_case(m: int, k: int, n: int, gelu: bool = False) -> BenchCase:
    activation = "gelu" if gelu else None

    def run_eager(x: Tensor, norm_weight: Tensor, norm_bias: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out = F.linear(_layer_norm(x, norm_weight, norm_bias), weight, bias)
        return F.gelu(out) if gelu else out

    def run_tileweld(x: Tensor, norm_weight: Tensor, norm_bias: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return tw.layer_norm_linear(x, norm_weight, norm_bias, weight, bias, activation=activation)

    name = "LayerNorm+linear" + "+GELU" * gelu
    module_factories = _make_fused_factories("LayerNormLinear", k, n, activation=activation)
    return BenchCase(name, _label_sizes("MKN", m, k, n), "MK K K NK N", run_tileweld, run_eager, {}, module_factories)


def make_rms_norm_linear_case(m: int, k: int, n: int) -> BenchCase:
    return BenchCase(
        "RMSNorm+linear",
        _label_sizes("MKN", m, k, n),
        "MK K NK",
        lambda x, norm_weight, weight: tw.linear(x, weight, norm=tw.Norm.rms(norm_weight, RMS_EPS)),
        lambda x, norm_weight, weight: F.linear(_rms_norm(x, norm_weight), weight),
        {"Liger": lambda x, norm_weight, weight: F.linear(baselines.liger_rms_norm(x, norm_weight), weight)},
        _make_fused_factories("RMSNormLinear", k, n, bias=False, eps=RMS_EPS),
    )


def make_linears_case(m: int, k: int, kv_width: int) -> BenchCase:
    def project_all(x: Tensor, weights: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(F.linear(x, weight) for weight in weights)

    return BenchCase(
        "RMSNorm+q,k,v",
        _label_sizes("MKN", m, k, kv_width),
        "MK K KK NK NK",
        lambda x, norm_weight, *weights: tw.linears(x, weights, norm=tw.Norm.rms(norm_weight, RMS_EPS)),
        lambda x, norm_weight, *weights: project_all(_rms_norm(x, norm_weight), weights),
        {"Liger": lambda x, norm_weight, *weights: project_all(baselines.liger_rms_norm(x, norm_weight), weights)},
    )


def make_mlp_case(m: int, width: int, hidden_width: int) -> BenchCase:
    def run_eager(
        x: Tensor, norm_weight: Tensor, norm_bias: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor
    ) -> Tensor:
        return x + F.linear(F.gelu(F.linear(_layer_norm(x, norm_weight, norm_bias), w1, b1)), w2, b2)

    def run_tileweld(
        x: Tensor, norm_weight: Tensor, norm_bias: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor
    ) -> Tensor:
        return tw.mlp(x, w1, b1, w2, b2, norm=tw.Norm.layer(norm_weight, norm_bias), residual=x)

    module_factories = _make_fused_factories("MLP", width, hidden_width, norm="layer", residual=True)
    return BenchCase(
        "MLP",
        _label_sizes("MKN", m, width, hidden_width),
        "MK K K NK N KN K",
        run_tileweld,
        run_eager,
        {},
        module_factories,
    )


def make_gated_mlp_case(m: int, width: int, hidden_width: int, recompute: bool = False) -> BenchCase:
    return BenchCase(
        "recomputed " * recompute + "gated MLP",
        _label_sizes("MKN", m, width, hidden_width),
        "MK NK NK KN",
        lambda x, gate, up, down: tw.gated_mlp(x, gate, up, down, recompute=recompute),
        lambda x, gate, up, down: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down),
        {"Liger": baselines.liger_gated_mlp, "QuACK": baselines.QuackGatedMLP(recompute)},
        _make_fused_factories("GatedMLP", width, hidden_width, recompute=recompute),
    )


def make_cross_entropy_case(m: int, num_classes: int) -> BenchCase:
    return BenchCase(
        "cross-entropy",
        _label_sizes("MN", m, num_classes),
        "MN M:labels",
        tw.cross_entropy,
        lambda logits, target: F.cross_entropy(logits, target),
        {"Liger": baselines.liger_cross_entropy, "QuACK": baselines.quack_cross_entropy},
        _make_drop_in_factories("CrossEntropyLoss"),
    )


def make_linear_cross_entropy_case(m: int, width: int, num_classes: int) -> BenchCase:
    return BenchCase(
        "linear+cross-entropy",
        _label_sizes("MKN", m, width, num_classes),
        "MK NK M:labels",
        tw.linear_cross_entropy,
        lambda x, weight, target: F.cross_entropy(F.linear(x, weight).float(), target),
        {
            "Liger": baselines.liger_linear_cross_entropy,
            "QuACK": baselines.quack_linear_cross_entropy,
            "CCE": baselines.cce_linear_cross_entropy,
        },
        _make_fused_factories("LinearCrossEntropyLoss", width, num_classes, bias=False),
    )

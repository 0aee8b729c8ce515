"""peft's LoRA layer, whose unfused scaling and addition take five passes over the layer's output."""

from typing import Any

import torch
from torch import Tensor

from tileweld.ops.linear import linear
from tileweld.patching.children import get_compute_dtype, get_linear_weights
from tileweld.patching.rules.base import Arguments, Rule


class LoraRule(Rule):
    """Fuses `lora_B`, the scale and the addition. The base layer, dropout and `lora_A` are called as usual."""

    summary = "lora_B + scale + residual"
    inlines_children = False

    def get_fallback_reason(self, module: Any) -> str | None:
        return "uses a LoRA variant, such as DoRA" if module.lora_variant else None

    def supports_call(self, module: Any, input: Any, arguments: Arguments) -> bool:
        if arguments or module.disable_adapters or module.merged or self.get_fallback_reason(module) is not None:
            return False
        return all(
            _can_scale_before_matmul(_get_lora_b_weight(module, name), module.scaling[name])
            for name in _get_active_adapters(module)
        )

    def run(self, module: Any, input: Tensor, arguments: Arguments) -> Tensor:
        result = module.base_layer(input)
        dtype = result.dtype
        for name in _get_active_adapters(module):
            lora_a = module.lora_A[name]
            input = module._cast_input_dtype(input, lora_a.weight.dtype)
            low_rank = lora_a(module.lora_dropout[name](input)) * module.scaling[name]
            result = linear(low_rank, _get_lora_b_weight(module, name), residual=result)
        return result.to(dtype)


def _get_active_adapters(module: Any) -> list[str]:
    return [name for name in module.active_adapters if name in module.lora_A]


def _get_lora_b_weight(module: Any, name: str) -> Any:
    weights = get_linear_weights(module.lora_B[name])
    return weights[0] if weights is not None and weights[1] is None else None


def _can_scale_before_matmul(weight: Tensor | None, scale: Any) -> bool:
    """In float16, scaling before `lora_B` instead of after it would change which values overflow and underflow."""
    return (
        weight is not None
        and isinstance(scale, int | float)
        and (scale == 1 or get_compute_dtype(weight) != torch.float16)
    )


RULES: dict[str | None, Rule] = {"peft.LoraLinear": LoraRule()}

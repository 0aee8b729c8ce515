"""transformers' self-attention. The projections and RoPE are fused; the KV cache and attention stay the library's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.nn import Module

from tileweld.generation.attention import DecodeMask
from tileweld.ops.rope import rope
from tileweld.patching.attention_backend import run_attention
from tileweld.patching.children import get_child, get_norm, get_post_ops
from tileweld.patching.fusions import apply_linear_residual, project_heads
from tileweld.patching.matching.identification import get_defining_module, identify_class, identify_module
from tileweld.patching.rules.base import Arguments, SublayerContext, SublayerRule, strip_cross_attention_arguments


@dataclass(eq=False)
class AttentionRule(SublayerRule):
    qkv_names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # or one packed projection
    output_name: str | None = "o_proj"
    post_op_names: tuple[str, ...] = ()
    head_dim_name: str = "head_dim"
    dropout_name: str = "attention_dropout"  # of a probability or an nn.Dropout
    uses_cache: bool = False
    uses_rope: bool = False
    qk_norm_head_axis: int | None = None  # the head axis of the original code's input to q_norm and k_norm
    get_extra_arguments: Callable[[Any], Arguments] | None = None  # for the attention function

    @property
    def summary(self) -> str:  # type: ignore[override]
        return "q, k and v together" + ("; RoPE" if self.uses_rope else "")

    def get_fallback_reason(self, module: Any) -> str | None:
        state = module.__dict__
        if state.get("is_cross_attention"):
            return "cross-attention is not supported"
        for hub_function in state["_kernel_funcs"].values() if "_kernel_funcs" in state else ():
            if "forward" in hub_function.__dict__:
                return "uses a kernel from the Hugging Face Hub"
        return "reorder_and_upcast_attn is set" if state.get("reorder_and_upcast_attn") else None

    def supports_call(self, module: Any, input: Any, arguments: Arguments) -> bool:
        return (
            input.ndim == 3 and strip_cross_attention_arguments(arguments) and self.get_fallback_reason(module) is None
        )

    def run_fused(
        self, module: Any, input: Tensor, arguments: Arguments, context: SublayerContext
    ) -> tuple[Tensor, Tensor | None]:
        norm, post_ops, residual = context
        library, mask = get_defining_module(module), arguments.pop("attention_mask", None)
        layers = [get_child(module, name) for name in self.qkv_names]
        q, k, v, residual = project_heads(input, norm, layers, (-1, getattr(module, self.head_dim_name)), residual)
        if type(mask) is DecodeMask and (prologue := self._read_prologue(module, library, q, arguments)) is not None:
            arguments["prologue"] = prologue
        else:
            q, k = self._apply_prologue(module, library, q, k, arguments)
        if self.uses_cache:
            k, v = _update_cache(module, k, v, arguments)
        if self.get_extra_arguments is not None:
            arguments.update(self.get_extra_arguments(module))
        dropout = get_child(module, self.dropout_name) if module.training else 0.0
        dropout = dropout.p if isinstance(dropout, Module) else dropout
        implementation = module.config._attn_implementation
        attention_function = library.ALL_ATTENTION_FUNCTIONS.get_interface(
            implementation, library.eager_attention_forward
        )
        attend = functools.partial(attention_function, module)
        if implementation == "sdpa":
            attend = functools.partial(run_attention, module, attend)
        out, attention_weights = attend(q, k, v, mask, dropout=dropout, scaling=module.scaling, **arguments)
        out = out.flatten(2)
        if self.output_name is None:
            return out.contiguous(), attention_weights
        post_ops = get_post_ops(module, self.post_op_names, post_ops)
        return apply_linear_residual(out, get_child(module, self.output_name), post_ops, residual), attention_weights

    def _apply_prologue(
        self, module: Any, library: Any, q: Tensor, k: Tensor, arguments: Arguments
    ) -> tuple[Tensor, Tensor]:
        """Return `q` and `k` after their norms and RoPE."""
        if self.qk_norm_head_axis is not None:
            q = normalize_heads(get_child(module, "q_norm"), q, self.qk_norm_head_axis)
            k = normalize_heads(get_child(module, "k_norm"), k, self.qk_norm_head_axis)
        if not self.uses_rope:
            return q, k
        apply_rope = rope if _has_known_rope(library) else library.apply_rotary_pos_emb
        return apply_rope(q, k, *arguments.pop("position_embeddings"))

    def _read_prologue(self, module: Any, library: Any, q: Tensor, arguments: Arguments) -> Arguments | None:
        """Return the norms and RoPE as arguments of `decode_attention`, or None if it does not implement them."""
        names = () if self.qk_norm_head_axis is None else ("q_norm", "k_norm")
        prologue: Arguments = {name: get_norm(get_child(module, name), q) for name in names}
        if any(norm is None for norm in prologue.values()) or (self.uses_rope and not _has_known_rope(library)):
            return None
        if self.uses_rope:
            prologue["cos"], prologue["sin"] = arguments["position_embeddings"]
        return prologue


def _has_known_rope(library: Any) -> bool:
    return identify_class(library, "apply_rotary_pos_emb") is not None


def normalize_heads(norm: Module, heads: Tensor, original_head_axis: int) -> Tensor:
    """Normalize [batch, num_heads, length, head_dim] in token-major order, which is its memory order.

    A modified norm, which could observe the axis order, gets that of the original code.
    """
    if original_head_axis == 1 and identify_module(norm) is None:
        return norm(heads)
    return norm(heads.transpose(1, 2)).transpose(1, 2)


def _update_cache(module: Any, k: Tensor, v: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
    """Append `k` and `v` to the KV cache, if there is one, and return the cached keys and values.

    Versions of transformers that name the argument `cache` also pass the remaining arguments to `update`.
    """
    uses_new_api = "past_key_values" not in arguments
    cache = arguments.pop("cache" if uses_new_api else "past_key_values", None)
    if cache is None:
        return k, v
    self_attention_cache: Any = getattr(cache, "self_attention_cache", cache)
    return self_attention_cache.update(k, v, module.layer_idx, **({"kwargs": arguments} if uses_new_api else {}))


def _get_window(module: Any) -> Arguments:
    return {"sliding_window": module.sliding_window}


def _get_window_from_config(module: Any) -> Arguments:
    return {"sliding_window": getattr(module.config, "sliding_window", None)}


def _get_window_and_softcap(module: Any) -> Arguments:
    return {"sliding_window": module.sliding_window, "softcap": module.attn_logit_softcapping}


_ROPE_RULE = AttentionRule(uses_cache=True, uses_rope=True)
_ENCODER_RULE = AttentionRule(head_dim_name="attention_head_size", dropout_name="dropout")

RULES: dict[str | None, SublayerRule] = {
    "GPT2Attention": AttentionRule(
        ("c_attn",), "c_proj", ("resid_dropout",), dropout_name="attn_dropout", uses_cache=True
    ),
    "BertSelfAttention": replace(_ENCODER_RULE, qkv_names=("query", "key", "value"), output_name=None, uses_cache=True),
    "DistilBertSelfAttention": replace(_ENCODER_RULE, qkv_names=("q_lin", "k_lin", "v_lin"), output_name="out_lin"),
    "ViTAttention": AttentionRule(),
    "LlamaAttention": _ROPE_RULE,
    "MistralAttention": replace(_ROPE_RULE, get_extra_arguments=_get_window_from_config),
    "Qwen2Attention": replace(_ROPE_RULE, get_extra_arguments=_get_window),
    "Qwen3Attention": replace(_ROPE_RULE, get_extra_arguments=_get_window, qk_norm_head_axis=2),
    "Gemma2Attention": replace(_ROPE_RULE, get_extra_arguments=_get_window_and_softcap),
    "Gemma3Attention": replace(_ROPE_RULE, get_extra_arguments=_get_window, qk_norm_head_axis=1),
}

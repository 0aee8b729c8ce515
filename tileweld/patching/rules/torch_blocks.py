"""`nn.TransformerEncoderLayer`, and sequences of norm, linear and activation in an `nn.Sequential`."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from tileweld.compat.modules import SELF_ATTENTION_METHOD, SUBMODULES_KEY, to_additive_mask
from tileweld.compat.tracing import TRACEABLE_TENSOR_TYPES
from tileweld.ops.linear import linear
from tileweld.patching.attention_backend import run_attention
from tileweld.patching.children import (
    NORM_SPECS,
    get_child,
    get_linear_weights,
    get_post_ops,
    identify_activation,
    is_identity,
)
from tileweld.patching.fusions import add_residual, apply_mlp, apply_norm, apply_norm_linear, project_packed_qkv
from tileweld.patching.matching.identification import identify_module
from tileweld.patching.rules.base import Arguments, Rule, summarize_layer


class EncoderLayerRule(Rule):
    def get_summary(self, module: Any) -> str:
        return summarize_layer(_is_supported_attention(get_child(module, "self_attn")), True, module.norm_first)

    def supports_call(self, module: Any, input: Any, arguments: Arguments) -> bool:
        return not input.is_nested

    def run(self, module: Any, input: Tensor, arguments: Arguments) -> Tensor:
        norm1, norm2 = get_child(module, "norm1"), get_child(module, "norm2")
        layers = get_child(module, "linear1"), get_child(module, "activation"), get_child(module, "linear2")
        hidden_ops, post_ops = get_post_ops(module, ("dropout",)), get_post_ops(module, ("dropout2",))
        if module.norm_first:
            input = _run_attention(module, input, norm1, **arguments)
            return apply_mlp(input, norm2, layers, hidden_ops, post_ops, input)
        input = apply_norm(norm1, _run_attention(module, input, None, **arguments))
        return apply_norm(norm2, apply_mlp(input, None, layers, hidden_ops, post_ops, input))


def _run_attention(
    layer: Any, input: Tensor, norm: Module | None, src_mask: Any, src_key_padding_mask: Any, is_causal: bool
) -> Tensor:
    """Return `input + dropout(attention(norm(input)))`."""
    attention = get_child(layer, "self_attn")
    dtype = input.dtype
    mask = to_additive_mask(src_mask, "src_mask", dtype)
    padding_mask = to_additive_mask(src_key_padding_mask, "src_key_padding_mask", dtype)
    is_supported = _is_supported_attention(attention) and _has_supported_shapes(attention, input, mask, padding_mask)
    if not is_supported or (is_causal and mask is None):
        original_attention = getattr(layer, SELF_ATTENTION_METHOD)
        return input + original_attention(apply_norm(norm, input), mask, padding_mask, is_causal=is_causal)
    num_heads, is_causal = attention.num_heads, bool(is_causal) and padding_mask is None
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (-1, num_heads))
    if padding_mask is not None:
        mask = padding_mask[:, None, None] if mask is None else mask + padding_mask[:, None, None]
    to_heads_order = (0, 2, 1, 3) if attention.batch_first else (1, 2, 0, 3)
    from_heads_order = (0, 2, 1, 3) if attention.batch_first else (2, 0, 1, 3)
    *qkv, input = project_packed_qkv(input, norm, (attention.in_proj_weight, attention.in_proj_bias), input)
    q, k, v = [
        projection.view(*input.shape[:2], num_heads, attention.head_dim).permute(to_heads_order) for projection in qkv
    ]
    dropout = attention.dropout if attention.training else 0.0
    options = {"dropout_p": dropout, "is_causal": is_causal}
    out = run_attention(attention, F.scaled_dot_product_attention, q, k, v, None if is_causal else mask, **options)
    # Like nn.MultiheadAttention, read the parameters of out_proj without calling it.
    out_proj, post_ops = get_child(attention, "out_proj"), get_post_ops(layer, ("dropout1",))
    out = out.permute(from_heads_order).flatten(2)
    out = linear(out, out_proj.weight, out_proj.bias, residual=None if post_ops else input)
    return add_residual(out, post_ops, input) if post_ops else out


def _is_supported_attention(attention: Any) -> bool:
    return (
        identify_module(attention) == "nn.MultiheadAttention"
        and type(attention.in_proj_weight) in TRACEABLE_TENSOR_TYPES
        and attention.bias_k is None
        and not attention.add_zero_attn
    )


def _has_supported_shapes(attention: Any, input: Tensor, mask: Tensor | None, padding_mask: Tensor | None) -> bool:
    """Return False for unbatched or invalid shapes, which `nn.MultiheadAttention` then handles or rejects."""
    if input.ndim != 3:
        return False
    batch, length = input.shape[:2] if attention.batch_first else (input.shape[1], input.shape[0])
    is_mask_supported = mask is None or mask.shape in ((length, length), (batch * attention.num_heads, length, length))
    return is_mask_supported and (padding_mask is None or padding_mask.shape == (batch, length))


class SequentialRule(Rule):
    """Matches patterns on every call, because the children of a Sequential are often changed."""

    summary = "runs of norm, linear and activation"
    inlines_children = False  # unmatched children are expected, so the report omits them

    def is_profitable(self, module: Any, parent: Module | None) -> bool:
        children = list(module.__dict__[SUBMODULES_KEY].values())
        return any(_match_pattern(children, index) is not None for index in range(len(children)))

    def run(self, module: Any, input: Any, arguments: Arguments) -> Any:
        children, index = list(module.__dict__[SUBMODULES_KEY].values()), 0
        while index < len(children):
            match = _match_pattern(children, index)
            if match is None:
                input, index = children[index](input), index + 1
                continue
            norm, linear1, activation, linear2, index = match
            if linear2 is None:
                input = apply_norm_linear(input, norm, linear1, activation)
            else:
                input = apply_mlp(input, norm, (linear1, activation, linear2), (), (), None)
        return input


def _match_pattern(children: list[Any], start: int) -> tuple[Any, Any, Any, Any, int] | None:
    """Match `[norm] linear [activation [linear]]` at index `start`. At least two modules must match.

    Return `(norm, linear1, activation, linear2, end index)` with None for absent modules, or None without a match.
    """
    lookahead = [*children[start : start + 5], None, None, None, None, None]
    norm = lookahead.pop(0) if identify_module(lookahead[0]) in NORM_SPECS else None
    linear1, activation, *rest = lookahead
    if get_linear_weights(linear1) is None:
        return None
    end = start + (1 if norm is None else 2)
    if identify_activation(activation) is None:
        return None if norm is None else (norm, linear1, None, None, end)
    identity_count = 1 if is_identity(rest[0]) else 0
    if get_linear_weights(rest[identity_count]) is None:
        return norm, linear1, activation, None, end + 1
    return norm, linear1, activation, rest[identity_count], end + 2 + identity_count


RULES: dict[str | None, Rule] = {"nn.TransformerEncoderLayer": EncoderLayerRule(), "nn.Sequential": SequentialRule()}

"""timm's attention blocks, and its Swin and ConvNeXt blocks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tileweld.ops.matmul import matmul
from tileweld.ops.softmax import softmax
from tileweld.patching.children import get_child, get_compute_dtype, get_post_ops, is_identity
from tileweld.patching.fusions import add_residual, apply_linear_residual, apply_norm, project_heads
from tileweld.patching.matching.identification import identify_module
from tileweld.patching.rules import feed_forward
from tileweld.patching.rules.attention import normalize_heads
from tileweld.patching.rules.base import (
    Arguments,
    Rule,
    SublayerContext,
    SublayerRule,
    can_inline,
    fuse_or_call,
    summarize_layer,
)
from tileweld.patching.swin_windows import merge_windows, partition_windows


class PackedAttentionRule(SublayerRule):
    summary = "q, k and v together"

    def get_fallback_reason(self, module: Any) -> str | None:
        if get_child(module, "gate") is not None:
            return "gated attention is not supported"
        return None if module.fused_attn else "fused_attn is False"

    def supports_call(self, module: Any, input: Any, arguments: Arguments) -> bool:
        return input.ndim == 3 and self.get_fallback_reason(module) is None

    def run_fused(self, module: Any, input: Tensor, arguments: Arguments, context: SublayerContext) -> Tensor:
        norm, post_ops, residual = context
        head_shape = module.num_heads, module.head_dim  # -1 cannot be inferred for an empty batch
        q, k, v, residual = project_heads(input, norm, [get_child(module, "qkv")], head_shape, residual)
        q_norm, k_norm = get_child(module, "q_norm"), get_child(module, "k_norm")
        if not (is_identity(q_norm) and is_identity(k_norm)):
            q, k = normalize_heads(q_norm, q, 1), normalize_heads(k_norm, k, 1)
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=_get_dropout_probability(module), **arguments)
        out = add_residual(out.transpose(1, 2).flatten(2), get_post_ops(module, ("norm",)), None)
        post_ops = get_post_ops(module, ("proj_drop",), post_ops)
        return apply_linear_residual(out, get_child(module, "proj"), post_ops, residual)


class WindowAttentionRule(SublayerRule):
    summary = "q, k and v together; scale + position bias + mask + softmax"

    def supports_call(self, module: Any, input: Any, arguments: Arguments) -> bool:
        softmax_module = get_child(module, "softmax")
        return input.ndim == 3 and identify_module(softmax_module) == "nn.Softmax" and softmax_module.dim == -1

    def run_fused(self, module: Any, input: Tensor, arguments: Arguments, context: SublayerContext) -> Tensor:
        norm, post_ops, residual = context
        q, k, v, residual = project_heads(input, norm, [get_child(module, "qkv")], (module.num_heads, -1), residual)
        mask, bias = arguments["mask"], _get_position_bias(module)
        if mask is not None:  # one mask per window, shared by all images
            bias = bias + mask[:, None]
        if module.fused_attn:
            bias = bias[None] if mask is None else bias.repeat(len(input) // len(mask), 1, 1, 1)
            out = F.scaled_dot_product_attention(q, k, v, bias, _get_dropout_probability(module))
        else:  # torch.matmul would copy q, k and v, and is slow on windows of 49 tokens
            scale = module.scale
            if get_compute_dtype(q) == torch.float16:  # unscaled scores could overflow
                q, scale = q * scale, 1.0
            scores = matmul(q, k.mT)
            if mask is None:
                probabilities = softmax(scores, scale=scale, mask=bias)
            else:
                probabilities = softmax(scores.view(-1, *bias.shape), scale=scale, mask=bias).flatten(0, 1)
            out = matmul(add_residual(probabilities, get_post_ops(module, ("attn_drop",)), None), v)
        post_ops = get_post_ops(module, ("proj_drop",), post_ops)
        return apply_linear_residual(out.transpose(1, 2).flatten(2), get_child(module, "proj"), post_ops, residual)


class SwinBlockRule(Rule):
    def get_summary(self, module: Any) -> str:
        inlines_attention = can_inline(ATTENTION_RULES, get_child(module, "attn"))
        inlines_mlp = can_inline(feed_forward.RULES, get_child(module, "mlp"))
        return summarize_layer(inlines_attention, inlines_mlp, True, "q, k, v; position bias + mask + softmax")

    def run(self, module: Any, input: Tensor, arguments: Arguments) -> Tensor:
        tokens = self._run_attention(module, input).flatten(1, 2)
        context = SublayerContext(get_child(module, "norm2"), get_post_ops(module, ("drop_path2",)), tokens)
        return fuse_or_call(feed_forward.RULES, get_child(module, "mlp"), tokens, {}, context).reshape(input.shape)

    def _run_attention(self, module: Any, input: Tensor) -> Tensor:
        norm, post_ops = get_child(module, "norm1"), get_post_ops(module, ("drop_path1",))
        window, shift = tuple(module.window_size), tuple(module.shift_size)
        # Fusion moves the norm after the window partition, which is invalid with padding or a hook on the norm.
        if input.shape[1] % window[0] or input.shape[2] % window[1] or identify_module(norm) is None:
            return add_residual(module._attn(apply_norm(norm, input)), post_ops, input)
        tokens = partition_windows(input, window, shift)
        mask = module.get_attn_mask(input) if module.dynamic_mask else module.attn_mask
        context = SublayerContext(norm, (), None if post_ops else tokens)  # drop path is sampled per image
        out = fuse_or_call(ATTENTION_RULES, get_child(module, "attn"), tokens, {"mask": mask}, context)
        out = merge_windows(out, input.shape, window, shift)
        return add_residual(out, post_ops, input) if post_ops else out


class ConvNextBlockRule(Rule):
    def get_summary(self, module: Any) -> str:
        inlines_mlp = can_inline(feed_forward.RULES, get_child(module, "mlp"))
        return "norm + MLP + layer scale + residual" if inlines_mlp else "norm"

    def get_fallback_reason(self, module: Any) -> str | None:
        return "use_conv_mlp is set" if module.use_conv_mlp else None

    def run(self, module: Any, input: Tensor, arguments: Arguments) -> Tensor:
        """timm stores these images channels-last, so the permuted tensors are contiguous."""
        conv_output = get_child(module, "conv_dw")(input).permute(0, 2, 3, 1)
        mlp, norm, drop_path = get_child(module, "mlp"), get_child(module, "norm"), get_child(module, "drop_path")
        scale = [] if module.gamma is None else [module.gamma]
        shortcut = get_child(module, "shortcut")
        if not is_identity(shortcut) or identify_module(drop_path) not in ("nn.Identity", "timm.DropPath"):
            out = fuse_or_call(feed_forward.RULES, mlp, conv_output, {}, SublayerContext(norm, scale))
            return drop_path(out.permute(0, 3, 1, 2)) + shortcut(input)
        context = SublayerContext(norm, [*scale, *get_post_ops(module, ("drop_path",))], input.permute(0, 2, 3, 1))
        return fuse_or_call(feed_forward.RULES, mlp, conv_output, {}, context).permute(0, 3, 1, 2)


def _get_position_bias(module: Any) -> Tensor:
    """Return the relative position bias of shape [num_heads, tokens, tokens].

    The backward of `embedding` is one kernel, while that of indexing sorts. The cast makes it accumulate in float32.
    """
    table = module.relative_position_bias_table
    bias = F.embedding(module.relative_position_index, table.to(torch.promote_types(table.dtype, torch.float32)))
    return bias.permute(2, 0, 1).to(table.dtype, memory_format=torch.contiguous_format, copy=True)


def _get_dropout_probability(module: Any) -> float:
    return get_child(module, "attn_drop").p if module.training else 0.0


ATTENTION_RULES: dict[str | None, SublayerRule] = {
    "timm.Attention": PackedAttentionRule(),
    "timm.WindowAttention": WindowAttentionRule(),
}
RULES: dict[str | None, Rule] = {
    **ATTENTION_RULES,
    "timm.SwinTransformerBlock": SwinBlockRule(),
    "timm.ConvNeXtBlock": ConvNextBlockRule(),
}

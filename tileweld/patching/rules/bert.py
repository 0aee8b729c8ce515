"""BERT's post-norm layer, in which a separate module holds each sublayer's last linear layer, residual and norm."""

from typing import Any

from torch import Tensor

from tileweld.patching.children import get_child, get_post_ops
from tileweld.patching.fusions import apply_linear_residual, apply_mlp, apply_norm, apply_norm_linear
from tileweld.patching.matching.identification import identify_module
from tileweld.patching.rules import attention
from tileweld.patching.rules.base import (
    EMPTY_CONTEXT,
    Arguments,
    Rule,
    call_child,
    can_inline,
    fuse_or_call,
    strip_cross_attention_arguments,
    summarize_layer,
)
from tileweld.patching.rules.feed_forward import get_chunking_fallback_reason


class BertIntermediateRule(Rule):
    summary = "linear + activation"

    def run(self, module: Any, input: Tensor, arguments: Arguments) -> Tensor:
        return apply_norm_linear(input, None, get_child(module, "dense"), get_child(module, "intermediate_act_fn"))


class BertOutputRule(Rule):
    summary = "linear + residual; norm"

    def run(self, module: Any, input: Tensor, arguments: Arguments) -> Tensor:
        return _run_output(module, input, arguments["input_tensor"])


class BertLayerRule(Rule):
    def get_summary(self, module: Any) -> str:
        block = get_child(module, "attention")
        inlines_attention = _is_unmodified_self_attention(block) and can_inline(
            attention.RULES, get_child(block, "self")
        )
        inlines_mlp = _is_unmodified_mlp(get_child(module, "intermediate"), get_child(module, "output"))
        return summarize_layer(inlines_attention, inlines_mlp, norm_first=False)

    def get_fallback_reason(self, module: Any) -> str | None:
        return get_chunking_fallback_reason(module)

    def supports_call(self, module: Any, input: Any, arguments: Arguments) -> bool:
        return strip_cross_attention_arguments(arguments) and self.get_fallback_reason(module) is None

    def run(self, module: Any, input: Tensor, arguments: Arguments) -> Tensor:
        input = _run_attention(get_child(module, "attention"), input, arguments)
        intermediate, output = get_child(module, "intermediate"), get_child(module, "output")
        if not _is_unmodified_mlp(intermediate, output):
            return output(intermediate(input), input)
        layers = (
            get_child(intermediate, "dense"),
            get_child(intermediate, "intermediate_act_fn"),
            get_child(output, "dense"),
        )
        out = apply_mlp(input, None, layers, (), get_post_ops(output, ("dropout",)), input)
        return apply_norm(get_child(output, "LayerNorm"), out)


def _is_unmodified_self_attention(block: Any) -> bool:
    return identify_module(block) == "BertAttention" and not block.is_cross_attention


def _is_unmodified_mlp(intermediate: Any, output: Any) -> bool:
    return identify_module(intermediate) == "BertIntermediate" and identify_module(output) == "BertOutput"


def _run_attention(block: Any, input: Tensor, arguments: Arguments) -> Tensor:
    if not _is_unmodified_self_attention(block):
        return call_child(block, input, arguments, ("attention_mask",))[0]
    attention_output = fuse_or_call(attention.RULES, get_child(block, "self"), input, arguments, EMPTY_CONTEXT)
    output = get_child(block, "output")
    if identify_module(output) == "BertOutput":
        return _run_output(output, attention_output, input)
    return output(attention_output, input)


def _run_output(module: Any, input: Tensor, residual: Tensor) -> Tensor:
    out = apply_linear_residual(input, get_child(module, "dense"), get_post_ops(module, ("dropout",)), residual)
    return apply_norm(get_child(module, "LayerNorm"), out)


RULES: dict[str | None, Rule] = {
    "BertIntermediate": BertIntermediateRule(),
    "BertOutput": BertOutputRule(),
    "BertLayer": BertLayerRule(),
}

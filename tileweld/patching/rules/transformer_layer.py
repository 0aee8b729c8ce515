"""A transformer layer of two residual sublayers: attention, then an MLP."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from tileweld.patching.children import get_child, get_post_ops
from tileweld.patching.fusions import apply_norm
from tileweld.patching.rules import attention, feed_forward, vision
from tileweld.patching.rules.base import (
    Arguments,
    Rule,
    SublayerContext,
    can_inline,
    fuse_or_call,
    strip_cross_attention_arguments,
    summarize_layer,
)

_SUBLAYER_RULES = attention.RULES | feed_forward.RULES | vision.ATTENTION_RULES


class SublayerSpec(NamedTuple):
    """The names of the children that form one residual sublayer."""

    norm_name: str
    block_name: str
    post_op_names: tuple[str, ...] = ()


@dataclass(eq=False)
class TransformerLayerRule(Rule):
    attention: SublayerSpec
    mlp: SublayerSpec
    positional_names: tuple[str, ...] | None = ()  # the attention block's calling convention: see `call_child`
    norm_first: bool = True

    def get_summary(self, module: Any) -> str:
        inlines_attention, inlines_mlp = (
            can_inline(_SUBLAYER_RULES, get_child(module, sublayer.block_name))
            for sublayer in (self.attention, self.mlp)
        )
        return summarize_layer(inlines_attention, inlines_mlp, self.norm_first)

    def supports_call(self, module: Any, input: Any, arguments: Arguments) -> bool:
        return strip_cross_attention_arguments(arguments)

    def run(self, module: Any, input: Tensor, arguments: Arguments) -> Tensor:
        input = self._run_sublayer(module, self.attention, input, arguments, self.positional_names)
        return self._run_sublayer(module, self.mlp, input, {}, ())

    def _run_sublayer(
        self,
        module: Any,
        sublayer: SublayerSpec,
        input: Tensor,
        arguments: Arguments,
        positional_names: tuple[str, ...] | None,
    ) -> Tensor:
        norm, block = get_child(module, sublayer.norm_name), get_child(module, sublayer.block_name)
        post_ops = get_post_ops(module, sublayer.post_op_names)
        context = SublayerContext(norm if self.norm_first else None, post_ops, input)
        out = fuse_or_call(_SUBLAYER_RULES, block, input, arguments, context, positional_names)
        return out if self.norm_first else apply_norm(norm, out)


_LLAMA_RULE = TransformerLayerRule(
    SublayerSpec("input_layernorm", "self_attn"), SublayerSpec("post_attention_layernorm", "mlp"), positional_names=None
)

RULES: dict[str | None, Rule] = {
    "GPT2Block": TransformerLayerRule(SublayerSpec("ln_1", "attn"), SublayerSpec("ln_2", "mlp")),
    "DistilBertBlock": TransformerLayerRule(
        SublayerSpec("sa_layer_norm", "attention"), SublayerSpec("output_layer_norm", "ffn"), norm_first=False
    ),
    "ViTLayer": TransformerLayerRule(
        SublayerSpec("layernorm_before", "attention", ("dropout",)),
        SublayerSpec("layernorm_after", "mlp", ("dropout",)),
        positional_names=("attention_mask",),
    ),
    "timm.Block": TransformerLayerRule(
        SublayerSpec("norm1", "attn", ("ls1", "drop_path1")), SublayerSpec("norm2", "mlp", ("ls2", "drop_path2"))
    ),
    "LlamaDecoderLayer": _LLAMA_RULE,
    "Gemma2DecoderLayer": replace(
        _LLAMA_RULE,
        attention=SublayerSpec("input_layernorm", "self_attn", ("post_attention_layernorm",)),
        mlp=SublayerSpec("pre_feedforward_layernorm", "mlp", ("post_feedforward_layernorm",)),
    ),
}

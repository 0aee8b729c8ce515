"""Two-layer MLPs and gated MLPs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import Module

from tileweld.patching.children import get_child, get_post_ops
from tileweld.patching.fusions import apply_gated_mlp, apply_mlp
from tileweld.patching.rules.base import Arguments, SublayerContext, SublayerRule


def get_chunking_fallback_reason(module: Module) -> str | None:
    return "chunk_size_feed_forward is set" if module.__dict__.get("chunk_size_feed_forward") else None


@dataclass(eq=False)
class MlpRule(SublayerRule):
    linear1_name: str
    activation_name: str
    linear2_name: str
    hidden_op_names: tuple[str, ...] = ()
    post_op_names: tuple[str, ...] = ()
    summary = "MLP"

    def get_fallback_reason(self, module: Any) -> str | None:
        if isinstance(get_child(module, self.linear1_name), nn.Conv2d):
            return "uses convolutions instead of linear layers"
        return get_chunking_fallback_reason(module)

    def run_fused(self, module: Any, input: Tensor, arguments: Arguments, context: SublayerContext) -> Tensor:
        norm, post_ops, residual = context
        layers = (
            get_child(module, self.linear1_name),
            get_child(module, self.activation_name),
            get_child(module, self.linear2_name),
        )
        post_ops = get_post_ops(module, self.post_op_names, post_ops)
        return apply_mlp(input, norm, layers, get_post_ops(module, self.hidden_op_names), post_ops, residual)


class GatedMlpRule(SublayerRule):
    summary = "gated MLP"

    def run_fused(self, module: Any, input: Tensor, arguments: Arguments, context: SublayerContext) -> Tensor:
        gate, up, activation, down = [
            get_child(module, name) for name in ("gate_proj", "up_proj", "act_fn", "down_proj")
        ]
        return apply_gated_mlp(input, context.norm, (gate, up, activation, down), context.post_ops, context.residual)


RULES: dict[str | None, SublayerRule] = {
    "GPT2MLP": MlpRule("c_fc", "act", "c_proj", post_op_names=("dropout",)),
    "DistilBertFFN": MlpRule("lin1", "activation", "lin2", post_op_names=("dropout",)),
    "ViTMLP": MlpRule("fc1", "activation_fn", "fc2"),
    "timm.Mlp": MlpRule("fc1", "act", "fc2", hidden_op_names=("drop1", "norm"), post_op_names=("drop2",)),
    "LlamaMLP": GatedMlpRule(),
}

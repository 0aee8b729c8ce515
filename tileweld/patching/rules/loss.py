"""The head and loss of a causal language model."""

import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tileweld.ops.cross_entropy import cross_entropy
from tileweld.ops.linear_cross_entropy import linear_cross_entropy
from tileweld.patching.children import LinearWeights, get_child, get_linear_weights
from tileweld.patching.matching.identification import get_defining_module, identify_class
from tileweld.patching.rules.base import Arguments, Rule


@dataclass(eq=False)
class CausalLmLossRule(Rule):
    backbone_name: str = "model"
    output_class_name: str = "CausalLMOutputWithPast"
    passes_ids_positionally: bool = False
    has_softcap: bool = False
    keeps_logits: bool = True
    inlines_children = False

    def get_summary(self, module: Any) -> str:
        return "head + loss, without logits in training" if self.drops_logits(module) else "loss"

    def drops_logits(self, module: Any) -> bool:
        return self._get_head_weights(module) is not None

    def _get_head_weights(self, module: Any) -> LinearWeights | None:
        return None if self.keeps_logits else get_linear_weights(get_child(module, "lm_head"))

    def get_fallback_reason(self, module: Any) -> str | None:
        return "has a custom loss_function" if "_loss_function" in module.__dict__ else None

    def supports_call(self, module: Any, input: Any, arguments: Arguments) -> bool:
        logits_to_keep = arguments["logits_to_keep"]
        if arguments["labels"] is None or type(logits_to_keep) is not int or logits_to_keep != 0:
            return False
        loss_utils = sys.modules["transformers.loss.loss_utils"]
        # Without a loss_type, as in GPT-2, the property logs a warning, which torch.compile cannot trace.
        is_default = module.loss_type is None and self.get_fallback_reason(module) is None
        loss_function = loss_utils.LOSS_MAPPING["ForCausalLM"] if is_default else module.loss_function
        return loss_function is loss_utils.ForCausalLMLoss and identify_class(loss_utils, "ForCausalLMLoss") is not None

    def run(self, module: Any, input: Any, arguments: Arguments) -> Any:
        labels, _ = arguments.pop("labels"), arguments.pop("logits_to_keep")
        return_dict = arguments.pop("return_dict", None)
        backbone = get_child(module, self.backbone_name)
        outputs = (
            backbone(input, **arguments) if self.passes_ids_positionally else backbone(input_ids=input, **arguments)
        )
        loss, logits = self._compute_loss(module, outputs.last_hidden_state, labels, arguments)
        other_outputs = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
        result = getattr(get_defining_module(module), self.output_class_name)(loss=loss, logits=logits, **other_outputs)
        return result if (module.config.return_dict if return_dict is None else return_dict) else result.to_tuple()

    def _compute_loss(
        self, module: Any, hidden: Tensor, labels: Tensor, arguments: Arguments
    ) -> tuple[Tensor, Tensor | None]:
        ignore_index, token_count = arguments.get("ignore_index", -100), arguments.get("num_items_in_batch")
        targets = arguments.get("shift_labels")
        if targets is None:
            targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": "mean" if token_count is None else "sum"}
        softcap = module.config.final_logit_softcapping if self.has_softcap else None
        weights = self._get_head_weights(module) if module.training else None
        if weights is None:
            logits = get_child(module, "lm_head")(hidden)
            logits = logits if softcap is None else torch.tanh(logits / softcap) * softcap
            flat_logits = logits.reshape(-1, module.config.vocab_size)
            loss = cross_entropy(flat_logits, targets.flatten().to(flat_logits.device), dtype=torch.float32, **options)
        else:
            logits, targets = None, targets.flatten().to(hidden.device)
            loss = linear_cross_entropy(
                hidden.flatten(0, -2), weights[0], targets, weights[1], softcap=softcap, **options
            )
        if token_count is not None:  # the total over all gradient accumulation steps
            loss = loss / (token_count.to(loss.device) if isinstance(token_count, Tensor) else token_count)
        return loss, logits


RULES: dict[str | None, CausalLmLossRule] = {
    "GPT2LMHeadModel": CausalLmLossRule(
        "transformer", "CausalLMOutputWithCrossAttentions", passes_ids_positionally=True
    ),
    "LlamaForCausalLM": CausalLmLossRule(),
    "Gemma2ForCausalLM": CausalLmLossRule(has_softcap=True),
}
RULES_WITHOUT_LOGITS = {code_name: replace(rule, keeps_logits=False) for code_name, rule in RULES.items()}

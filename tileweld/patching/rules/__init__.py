"""One rule per kind of block. Each file ends with a table from the code names in `known_code.py` to its rules."""

from tileweld.compat.transformers_internals import uses_attention_interface
from tileweld.patching.matching.identification import identify_class
from tileweld.patching.rules import (
    attention,
    bert,
    feed_forward,
    leaf_modules,
    lora,
    loss,
    torch_blocks,
    transformer_layer,
    vision,
)
from tileweld.patching.rules.base import GENERATION_RULE, Rule

__all__ = ["GENERATION_RULE", "Rule", "get_rule"]

_RULES: dict[str | None, Rule] = {
    code_name: rule
    for rule_module in (
        attention,
        feed_forward,
        transformer_layer,
        lora,
        loss,
        bert,
        leaf_modules,
        torch_blocks,
        vision,
    )
    for code_name, rule in rule_module.RULES.items()
}


def get_rule(module_type: type, keep_logits: bool) -> Rule | None:
    code_name = identify_class(module_type)
    if not keep_logits and code_name in loss.RULES_WITHOUT_LOGITS:
        return loss.RULES_WITHOUT_LOGITS[code_name]
    return _RULES.get(code_name) or (GENERATION_RULE if uses_attention_interface(module_type) else None)

"""`patch` and `unpatch`: the traversal of a model, and the reasons in the report."""

import re
from typing import Any

import torch
from torch import nn
from torch.nn import Module
from torch.nn.utils import parametrize

from tileweld.compat.modules import has_global_hooks
from tileweld.compat.tracing import TRACEABLE_TENSOR_TYPES
from tileweld.generation.session import free_decoders
from tileweld.nn import drop_ins, submodules
from tileweld.patching.classes import forward_reaches_rule, get_class_without_wrappers, get_original_class, set_rule
from tileweld.patching.matching.identification import (
    fingerprint_method,
    identify_class,
    identify_module_with_recorders,
    overrides_callee,
)
from tileweld.patching.report import Report
from tileweld.patching.rules import GENERATION_RULE, Rule, get_rule

# A class without a rule is listed in the report only if its name suggests that it could be fused.
_REPORTED_CLASS_NAMES = re.compile(r"(Block|Layer|Attention|MLP|Mlp|LayerNorm|RMSNorm|CausalLM|LMHeadModel)$")


def patch(model: Module, *, keep_logits: bool = True) -> Report:
    """Make `model`, and no other model, run fused kernels. Its parameters, `state_dict` and outputs are unchanged.

    With `keep_logits=False`, a causal language model that is in training mode and is given labels computes its loss
    without materializing the logits, and returns None for them.
    """
    _check_model(model)
    if not isinstance(keep_logits, bool):
        raise TypeError(f"keep_logits must be True or False, not {keep_logits!r}")
    report = Report()
    _patch_recursively(model, "", None, False, keep_logits, report, set())
    if has_global_hooks():
        report.skipped[""] = "nothing is fused while a global module hook is registered"
    elif not keep_logits and not any(map(_drops_logits, model.modules())):
        reason = report.skipped.get("", "no rule fuses this model's head and loss")
        report.skipped[""] = f"{reason}, so keep_logits=False has no effect"
    return report


def unpatch(model: Module) -> None:
    """Undo `patch`, and free the graphs and caches that `generate` has kept."""
    _check_model(model)
    for module in model.modules():
        set_rule(module, None)
        free_decoders(module)


def _check_model(model: Any) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")


def _drops_logits(module: Module) -> bool:
    rule = get_rule(get_original_class(module), keep_logits=False)
    return rule is not None and _get_fallback_reason(rule, module) is None and rule.drops_logits(module)


def _patch_recursively(
    module: Module,
    path: str,
    parent: Module | None,
    parent_inlines: bool,
    keep_logits: bool,
    report: Report,
    visited_ids: set[int],
) -> None:
    """Patch `module` and its descendants. Inlined children are patched too, for calls where the parent falls back."""
    if id(module) in visited_ids:
        return
    visited_ids.add(id(module))
    if isinstance(module, torch.jit.ScriptModule):
        report.skipped[path] = "is a TorchScript module"
        return
    original = get_original_class(module)
    rule = _select_rule(module, parent, keep_logits)
    set_rule(module, rule)
    rule = None if rule is GENERATION_RULE else rule  # `explain` tells whether a call runs the decode loop

    fallback_reason = None if rule is None else _get_fallback_reason(rule, module)
    inlining_blocker = _get_inlining_blocker(module) if parent_inlines else None
    if fallback_reason is not None:
        report.skipped[path] = fallback_reason
    elif inlining_blocker is not None:
        report.skipped[path] = f"{inlining_blocker}, so it is called instead of inlined"
    elif identify_class(original) is None and (reason := _describe_unknown_class(original)) is not None:
        report.skipped[path] = reason
    is_fused = rule is not None and fallback_reason is None
    if rule is not None and is_fused and (inlining_blocker is not None or not parent_inlines):
        report.fused[path] = rule.get_summary(module)

    if original is nn.MultiheadAttention:  # it reads `out_proj` without calling it
        return
    is_inlined = parent_inlines and inlining_blocker is None and fallback_reason is None
    inlines_children = is_inlined or (rule is not None and is_fused and rule.inlines_children)
    for name, child in module.named_children():
        child_path = f"{path}.{name}" if path else name
        _patch_recursively(child, child_path, module, inlines_children, keep_logits, report, visited_ids)


def _select_rule(module: Module, parent: Module | None, keep_logits: bool) -> Rule | None:
    original = get_original_class(module)
    rule = None if original.__module__ == drop_ins.__name__ else get_rule(original, keep_logits)
    return rule if rule is not None and rule.is_profitable(module, parent) else None


def _get_fallback_reason(rule: Rule, module: Module) -> str | None:
    return rule.get_fallback_reason(module) if forward_reaches_rule(module) else "forward is overridden on the instance"


def _get_inlining_blocker(module: Module) -> str | None:
    """Return why a fused parent cannot inline `module`, or None."""
    module_type, code_name = type(module), identify_class(get_class_without_wrappers(module))
    if parametrize.is_parametrized(module):
        return "has a parametrization"
    if code_name is None:
        return f"no rule matches the source of {module_type.__module__}.{module_type.__name__}"
    if code_name == "peft.LoraLinear":
        return "is a peft adapter"
    if submodules.overrides_forward(module) or overrides_callee(module, code_name):
        return "forward is overridden on the instance"
    if identify_module_with_recorders(module) is None:
        return "has a hook"
    for name, parameter in module.named_parameters(recurse=False):
        if type(parameter) not in TRACEABLE_TENSOR_TYPES:
            return f"{name} has the tensor subclass {type(parameter).__name__}"
    return None


def _describe_unknown_class(module_type: type) -> str | None:
    """Return the report's reason for a class whose code is unknown, or None if it needs no entry."""
    known_bases = (base for base in module_type.__mro__[1:] if base is not Module and identify_class(base) is not None)
    base = next(known_bases, None)
    if base is not None and base is not nn.Sequential and get_rule(base, keep_logits=True) is not None:
        return f"is a subclass of {base.__name__}"
    is_adapter_or_tileweld = module_type.__module__.startswith(("peft.", "tileweld."))
    if is_adapter_or_tileweld or not _REPORTED_CLASS_NAMES.search(module_type.__name__):
        return None
    digest = fingerprint_method(module_type)
    if digest is None:
        return f"{module_type.__name__}.forward has an unknown wrapper or no readable source"
    return f"no rule matches the source of {module_type.__name__}.forward (fingerprint {digest})"

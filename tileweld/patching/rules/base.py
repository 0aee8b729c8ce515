"""The base classes of rules, and the functions with which a rule inlines or calls a child block."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from tileweld.compat.modules import FORWARD_HOOKS_KEY
from tileweld.patching.children import PostOp
from tileweld.patching.fusions import add_residual, apply_norm
from tileweld.patching.matching.identification import identify_module_with_recorders

type Arguments = dict[str, Any]  # a call's arguments after the first, by name, with their defaults


class Rule(ABC):
    """Replaces the `forward` of one kind of block. It stores the names of children, never modules or tensors."""

    summary: str  # for the report
    inlines_children = True  # if so, the report lists the children that cannot be inlined
    keeps_logits = True
    is_leaf = False  # the module has no children, and keeps its exact class

    def get_summary(self, module: Any) -> str:
        """Return the report's text. Override it if the block's children determine what is fused."""
        return self.summary

    def drops_logits(self, module: Any) -> bool:
        return False

    def is_profitable(self, module: Any, parent: Module | None) -> bool:
        """Return whether patching `module` can make it faster."""
        return True

    def get_fallback_reason(self, module: Any) -> str | None:
        """Return why the configuration of `module` requires its original code, or None."""
        return None

    def supports_call(self, module: Any, input: Any, arguments: Arguments) -> bool:
        """Return whether `run` supports this call. Otherwise the original `forward` runs."""
        return self.get_fallback_reason(module) is None

    @abstractmethod
    def run(self, module: Any, input: Any, arguments: Arguments) -> Any:
        """Return what the original `forward` returns. May modify `arguments`."""


class _GenerationRule(Rule):
    """Marks a language model whose `forward` is unknown. Its class gets only the decode loop."""

    def run(self, module: Any, input: Any, arguments: Arguments) -> Any:
        raise AssertionError("the class keeps its forward")


GENERATION_RULE: Rule = _GenerationRule()


class SublayerContext(NamedTuple):
    """The operations that a parent applies around a sublayer: `residual + post_ops(sublayer(norm(input)))`."""

    norm: Module | None = None
    post_ops: Sequence[PostOp] = ()
    residual: Tensor | None = None


EMPTY_CONTEXT = SublayerContext()


class SublayerRule(Rule):
    """A rule that can also fuse the norm before its block and the residual addition after it."""

    @abstractmethod
    def run_fused(self, module: Any, input: Tensor, arguments: Arguments, context: SublayerContext) -> Any:
        """Return the result including `context`, as the first element of a tuple if the block returns a tuple."""

    def run(self, module: Any, input: Any, arguments: Arguments) -> Any:
        return self.run_fused(module, input, arguments, EMPTY_CONTEXT)


def strip_cross_attention_arguments(arguments: Arguments) -> bool:
    """Remove the unused cross-attention arguments and return True, or return False for a cross-attention call."""
    if arguments.get("encoder_hidden_states") is not None:
        return False
    arguments.pop("encoder_hidden_states", None)
    arguments.pop("encoder_attention_mask", None)
    return True


def call_child(module: Module, input: Tensor, arguments: Arguments, positional_names: tuple[str, ...] | None) -> Any:
    """Call `module` with the original parent's calling convention, which hooks can observe.

    `positional_names` are passed positionally after `input`. If it is None, `input` is passed by keyword too.
    """
    if positional_names is None:
        return module(hidden_states=input, **arguments)
    return module(input, *[arguments.pop(name) for name in positional_names], **arguments)


def fuse_or_call(
    rules: Mapping[str | None, SublayerRule],
    module: Module,
    input: Tensor,
    arguments: Arguments,
    context: SublayerContext,
    positional_names: tuple[str, ...] | None = (),
) -> Tensor:
    """Run the sublayer `module` with its `context`: fused if one of `rules` supports the call, otherwise unfused."""
    rule = rules.get(identify_module_with_recorders(module))
    if rule is not None and rule.supports_call(module, input, arguments):
        result = rule.run_fused(module, input, arguments, context)
        for recorder in module.__dict__[FORWARD_HOOKS_KEY].values():
            recorder(module, (input,), result)
        return _get_first_output(result)
    norm, post_ops, residual = context
    return add_residual(
        _get_first_output(call_child(module, apply_norm(norm, input), arguments, positional_names)), post_ops, residual
    )


def can_inline(rules: Mapping[str | None, SublayerRule], module: Module) -> bool:
    """Return whether `fuse_or_call` would fuse `module` in its current configuration."""
    rule = rules.get(identify_module_with_recorders(module))
    return rule is not None and rule.get_fallback_reason(module) is None


def summarize_layer(inlines_attention: bool, inlines_mlp: bool, norm_first: bool, attention: str = "q, k, v") -> str:
    """Return the report's text for a transformer layer."""
    norm = "norm + " if norm_first else ""
    summaries = []
    if inlines_attention:
        summaries.append(f"{norm}{attention}; output + residual")
    if inlines_mlp:
        summaries.append(f"{norm}MLP + residual")
    separate_norm_count = 2 - inlines_attention - inlines_mlp if norm_first else 2
    if separate_norm_count:
        summaries.append("norm" if separate_norm_count == 1 else "norms")
    return "; ".join(summaries)


def _get_first_output(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result

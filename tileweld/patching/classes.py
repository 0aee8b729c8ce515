"""Patches one module without changing its parameters or any other module.

A block gets a subclass of the same name. A leaf module gets instance attributes, because initializers, weight-decay
filters and quantizers compare its exact class.
"""

import copyreg
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.nn import Module

from tileweld.compat.function_modes import get_mode_fallback_reason, is_function_mode_enabled
from tileweld.compat.modules import REPLICATE_METHOD, has_global_hooks
from tileweld.generation.api import make_generation_methods
from tileweld.nn.instance_method import InstanceMethod
from tileweld.patching.matching.fingerprints import unwrap_known_decorators
from tileweld.patching.matching.identification import identify_class, overrides_callee
from tileweld.patching.matching.known_code import INLINED_CALLEES
from tileweld.patching.rules import GENERATION_RULE, Rule, get_rule

_RULE_ATTRIBUTE = "_tileweld_rule"  # on the patched class, or on the instance where the class cannot change


def get_class_without_wrappers(module: Module) -> type:
    """Return the class of `module`, skipping the subclasses that FSDP2 and parametrizations generate."""
    return next(module_type for module_type in type(module).__mro__ if not _is_wrapper_class(module_type))


def get_original_class(module: Module) -> type:
    module_type = get_class_without_wrappers(module)
    return getattr(module_type, "_tileweld_original", module_type)


def set_rule(module: Module, rule: Rule | None) -> None:
    """Make `module` run `rule`, or its original code if `rule` is None."""
    original, current_class, state = get_original_class(module), get_class_without_wrappers(module), vars(module)
    _detach_leaf_methods(module)
    if current_class is not original and "_tileweld_original" not in vars(current_class):
        # A user's subclass of a patched class cannot be rebuilt on another base: that would break its `super()`.
        if rule is not getattr(current_class, _RULE_ATTRIBUTE):
            state[_RULE_ATTRIBUTE] = rule
    elif rule is not None and rule.is_leaf:
        _attach_leaf_methods(module, rule)
    else:
        _set_class(module, original if rule is None else _make_subclass(original, rule))


def forward_reaches_rule(module: Module) -> bool:
    """Return False if an instance `forward` wraps the unpatched one, as accelerate's mixed precision does."""
    state = vars(module)
    if "forward" not in state:
        return True
    function = state.get("_old_forward", state["forward"])  # accelerate's offloading hook calls this one
    return _is_patched_forward(inspect.unwrap(function, stop=_is_patched_forward))


def _is_patched_forward(function: Any) -> bool:
    return type(function) is InstanceMethod or getattr(function, "__globals__", None) is globals()


def _is_wrapper_class(module_type: type) -> bool:
    is_fsdp = any(base.__name__ == "FSDPModule" for base in (module_type, *module_type.__bases__))
    return is_fsdp or module_type.__module__ == torch.nn.utils.parametrize.__name__


def _replace_bound_forwards(module: Module, function: Any, replacement: Any) -> None:
    """Replace the instance's references to its bound `function`, which wrappers such as accelerate's keep."""
    for name, value in list(vars(module).items()):
        if isinstance(value, MethodType) and value.__self__ is module and value.__func__ is function:
            vars(module)[name] = replacement


def _set_class(module: Module, new_class: type) -> None:
    if new_class is not (old_class := get_class_without_wrappers(module)):
        previous_forward = type(module).forward
        module.__class__ = _replace_base(type(module), old_class, new_class)
        _replace_bound_forwards(module, previous_forward, MethodType(type(module).forward, module))


def _replace_base(module_type: type, old_class: type, new_class: type) -> type:
    """Rebuild the hierarchy of `module_type` with `new_class` in place of `old_class`."""
    if module_type is old_class:
        return new_class
    if not issubclass(module_type, old_class):
        return module_type
    # Omit `forward`: transformers generates one for every subclass of a layer, which wraps the base's.
    attributes = {name: value for name, value in vars(module_type).items() if name != "forward"}
    bases = tuple(_replace_base(base, old_class, new_class) for base in module_type.__bases__)
    return type(module_type.__name__, bases, attributes)


@functools.cache
def _make_subclass(original: Any, rule: Rule) -> type:
    def reduce_block(module: Module, protocol: int) -> tuple[Any, ...]:
        if type(module) is not patched:
            return object.__reduce_ex__(module, max(protocol, 2))  # type: ignore[return-value]
        return _empty_module, (original, rule.keeps_logits), module.__getstate__()

    # transformers finds a model's recorders, source file and saved architecture by these names.
    attributes = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    attributes |= {"__reduce_ex__": reduce_block, "_tileweld_original": original, _RULE_ATTRIBUTE: rule}
    attributes |= make_generation_methods(original, lambda model: getattr(model, _RULE_ATTRIBUTE, None) is not None)
    if rule is not GENERATION_RULE:
        attributes["forward"] = _make_forward(original, rule)
    patched = type(original)(original.__name__, (original,), attributes)
    patched._tileweld_forward = patched.forward
    return patched


def _attach_leaf_methods(module: Module, rule: Rule) -> None:
    forward = InstanceMethod("forward", _make_forward(get_class_without_wrappers(module), rule), module)
    _replace_bound_forwards(module, type(module).forward, forward)
    state = vars(module)
    state.setdefault("forward", forward)
    state[_RULE_ATTRIBUTE] = rule
    # These methods make shallow copies, whose `forward` would otherwise run on the source module.
    for name, function in (("__reduce_ex__", _reduce_leaf), (REPLICATE_METHOD, _replicate_leaf)):
        state[name] = InstanceMethod(name, function, module)


def _is_leaf_attribute(name: str, value: Any) -> bool:
    return name == _RULE_ATTRIBUTE or (type(value) is InstanceMethod and value.__name__ == name)


def _detach_leaf_methods(module: Module) -> None:
    state = vars(module)
    for name, value in list(state.items()):
        if _is_leaf_attribute(name, value):
            del state[name]
        elif type(value) is InstanceMethod and value.__self__ is module:
            state[name] = MethodType(type(module).forward, module)


def _reduce_leaf(module: Module, protocol: int) -> tuple[Any, ...]:
    state = {name: value for name, value in module.__getstate__().items() if not _is_leaf_attribute(name, value)}
    if identify_class(type(module)) is None:  # its class was replaced after patching
        return copyreg.__newobj__, (type(module),), state  # type: ignore[attr-defined]
    return _empty_module, (type(module), True), state


def _replicate_leaf(module: Module) -> Module:
    replica = getattr(type(module), REPLICATE_METHOD)(module)
    _detach_leaf_methods(replica)
    return replica


def _empty_module(original: type, keep_logits: bool) -> Module:
    """Create an uninitialized patched module for unpickling. Pickles refer to this function by name.

    The rule is looked up again, because the installed library version may differ from the one that was pickled.
    """
    module: Module = object.__new__(original)
    set_rule(module, get_rule(original, keep_logits))
    return module


@functools.cache
def _make_forward(original: Any, class_rule: Rule) -> Callable[..., Any]:
    """Return a `forward` that passes arguments to the rule by name, and falls back to the original code otherwise."""
    code_name, is_leaf = identify_class(original), class_rule.is_leaf
    callee_names = INLINED_CALLEES.get(code_name, ())
    _, *parameters = inspect.signature(unwrap_known_decorators(original.forward)).parameters.values()
    named_parameters = [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    names = tuple(parameter.name for parameter in named_parameters)
    defaults = {
        parameter.name: parameter.default for parameter in named_parameters if parameter.default is not parameter.empty
    }
    required = tuple(name for name in names if name not in defaults)
    is_variadic = len(named_parameters) < len(parameters)
    deprecated_cache_name = "past_key_values" if "cache" in names else None

    def bind_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """Return all arguments by name, with defaults, or None if the call does not match the signature."""
        passed = dict(zip(names, args), **kwargs)  # noqa: B905 (`strict` doubles the cost of zip)
        if deprecated_cache_name in passed:
            passed["cache"] = passed.pop(deprecated_cache_name)
        if len(passed) != len(args) + len(kwargs):
            return None
        for name in required:
            if name not in passed:
                return None
        arguments = {**defaults, **passed}
        return arguments if is_variadic or len(arguments) == len(names) else None

    def is_overridden(module: Module) -> bool:
        """Return whether a subclass or the instance replaces code that the rule implements."""
        if is_leaf and type(module) is not original and get_class_without_wrappers(module) is not original:
            return True
        for name in callee_names:
            if getattr(type(module), name) is not getattr(original, name):
                return True
        return overrides_callee(module, code_name)

    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        # A wrapper on the instance may still reference this function after `unpatch`, or after another `patch`.
        rule, arguments = getattr(self, _RULE_ATTRIBUTE, None), bind_arguments(args, kwargs)
        if (
            rule is not None
            and arguments is not None
            and identify_class(original) == code_name
            and not (has_global_hooks() or is_overridden(self) or torch.jit.is_tracing())
            and not (is_function_mode_enabled() and get_mode_fallback_reason())
        ):
            input = arguments.pop(names[0])
            if rule.supports_call(self, input, arguments):
                return rule.run(self, input, arguments)
        return (type(self) if is_leaf else original).forward(self, *args, **kwargs)

    # torch.compile counts recompilations by code object, so classes must not share one.
    forward.__code__ = forward.__code__.replace(co_name=f"{original.__name__}_forward")
    return functools.wraps(original.forward)(forward)  # Trainer and generate read the signature

"""Identifies the known code that a module runs. Fused blocks do so on every call, to detect changes after `patch`."""

import inspect
import sys
from typing import Any, NamedTuple

from torch.nn import Module

from tileweld.compat.modules import FORWARD_HOOKS_KEY, has_no_hooks
from tileweld.compat.tracing import assume_constant_result
from tileweld.nn import drop_ins
from tileweld.nn.submodules import overrides_forward
from tileweld.patching.matching.fingerprints import compute_fingerprint, unwrap_known_decorators
from tileweld.patching.matching.known_code import CODE_NAME_BY_FINGERPRINT, INLINED_CALLEES


class _Identification(NamedTuple):
    code_name: str | None
    function: Any
    callees: tuple[tuple[Any, str, Any], ...]  # (owner, name, function): the entry is stale if any is replaced


_identifications: dict[Any, _Identification] = {}


@assume_constant_result
def identify_class(owner: Any, method: str = "forward") -> str | None:
    """Return the code name of `owner`'s `method`, or None. For a free function, `owner` is its Python module."""
    cached = _identifications.get((owner, method))
    if cached is not None and getattr(owner, method) is cached.function:
        for callee_owner, name, function in cached.callees:
            if getattr(callee_owner, name) is not function:
                break
        else:
            return cached.code_name
    # Inherited methods are not cached: a subclass may change any behavior, and the cache would keep per-instance
    # classes alive. A TorchScript class's `forward` is not callable.
    if not callable(vars(owner).get(method)):
        return None
    cached = _identifications[owner, method] = _identify_uncached(owner, method)
    return cached.code_name


def identify_module(module: Any, ignore_forward_hooks: bool = False) -> str | None:
    """Return the code name of `module`, or None if it is unknown, has a hook, or has a method overridden."""
    code_name = identify_class(type(module))
    if (
        code_name is None
        or not has_no_hooks(module, ignore_forward_hooks)
        or ("forward" in module.__dict__ and overrides_forward(module))
    ):
        return None
    return None if code_name in INLINED_CALLEES and overrides_callee(module, code_name) else code_name


def identify_module_with_recorders(module: Any) -> str | None:
    """Like `identify_module`, but allow transformers' hooks that record attention weights. The caller must run them.

    They are registered on first use. If that disabled fusion, a checkpoint's recomputation could differ from forward.
    """
    code_name = identify_module(module, ignore_forward_hooks=True)
    if code_name is not None and (hooks := module.__dict__[FORWARD_HOOKS_KEY]):
        return code_name if all(map(_is_attention_recorder, hooks.values())) else None
    return code_name


@assume_constant_result
def _is_attention_recorder(hook: Any) -> bool:
    if not inspect.isfunction(hook) or hook.__globals__.get("__name__") != "transformers.utils.output_capturing":
        return False
    closure = {
        name: cell.cell_contents for name, cell in zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True)
    }
    return (closure.get("key"), closure.get("index")) == ("attentions", 1)


def overrides_callee(module: Module, code_name: str | None) -> bool:
    """Return whether the instance overrides a method that its `forward` calls."""
    for name in INLINED_CALLEES.get(code_name, ()):  # noqa: SIM110 (a generator is slower)
        if name in module.__dict__:
            return True
    return False


def get_defining_module(module: Module) -> Any:
    """Return the Python module that defines the original class of `module`."""
    module_type = type(module)
    return sys.modules[getattr(module_type, "_tileweld_original", module_type).__module__]


def fingerprint_method(owner: Any, method: str = "forward") -> str | None:
    """Return the fingerprint of `owner`'s `method` and of its inlined callees."""
    callees = [function for _, _, function in _get_inlined_callees(owner, method)]
    return compute_fingerprint(getattr(owner, method), *callees)


def _identify_uncached(owner: Any, method: str) -> _Identification:
    function = getattr(owner, method)
    if (original := vars(owner).get("_tileweld_original")) is not None:
        code_name = identify_class(original) if function is owner._tileweld_forward else None
        callees = (original, method, original.forward), *_get_inlined_callees(original, method)
        return _Identification(code_name, function, callees)
    callees = _get_inlined_callees(owner, method)
    defining_module = owner.__module__ if isinstance(owner, type) else owner.__name__
    for unwrapped in map(unwrap_known_decorators, (function, *(callee for _, _, callee in callees))):
        if unwrapped is None or unwrapped.__globals__.get("__name__") != defining_module:  # monkeypatched
            return _Identification(None, function, callees)
    # These have the same semantics in every version, so they need no fingerprint.
    if defining_module == drop_ins.__name__ or defining_module.startswith("torch.nn.modules."):
        return _Identification(f"nn.{owner.__name__}", function, callees)
    if isinstance(owner, type) and not _has_standard_call(owner):
        return _Identification(None, function, callees)
    return _Identification(CODE_NAME_BY_FINGERPRINT.get(fingerprint_method(owner, method)), function, callees)


def _has_standard_call(module_type: type) -> bool:
    defining_classes = (base for base in module_type.__mro__ if "__call__" in vars(base))
    return all(base is Module or base.__module__ == "transformers.modeling_layers" for base in defining_classes)


def _get_inlined_callees(owner: Any, method: str) -> tuple[tuple[Any, str, Any], ...]:
    """Return `(owner, name, function)` for each function that `method` calls and that a rule also replaces."""
    function = unwrap_known_decorators(getattr(owner, method))
    referenced_names = () if function is None else function.__code__.co_names
    names = sorted({name for names in INLINED_CALLEES.values() for name in names if name in referenced_names})
    return tuple((owner, name, getattr(owner, name)) for name in names if hasattr(owner, name))

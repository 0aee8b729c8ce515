"""Describes everything in a model that a CUDA graph of its step depends on, other than the values of its tensors."""

import inspect
from collections.abc import Hashable
from types import FunctionType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from tileweld.compat.modules import (
    BASE_MODULE_KEYS,
    FORWARD_HOOKS_KEY,
    SUBMODULES_KEY,
    has_no_hooks,
    is_compiled,
)
from tileweld.compat.transformers_internals import is_config, is_noop_hook, unwrap_hub_function
from tileweld.dispatch.operator import DTYPES
from tileweld.nn.submodules import overrides_forward

# Code from anywhere else may have side effects or read Python state, and a graph replays neither.
_KNOWN_PACKAGES = ("torch.nn.modules.", "transformers.", "peft.", "tileweld.")
_KNOWN_FUNCTION_PACKAGES = ("torch.", "kernels.", "contextlib.", *_KNOWN_PACKAGES)
_SCALAR_TYPES = frozenset((NoneType, bool, int, float, str, torch.dtype, torch.device))
_IGNORED_KEYS = BASE_MODULE_KEYS | {"generation_config"}


class ModelSignature:
    """`value` is equal for two states of a model if a graph of one serves the other. It references no tensor."""

    def __init__(self, model: Module, device: torch.device) -> None:
        self.storages: list[torch.UntypedStorage] = []  # a callback must not free what a running graph reads
        self._model, self._device = model, device
        self._items: list[Hashable] = []
        self._indices: dict[int, int] = {}  # by the id of each visited module, class and config
        try:
            self._add_module(model, "model")
        except RecursionError:
            raise NotImplementedError("an attribute of the model contains itself") from None
        self.value = tuple(self._items)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._indices
        self._items.append(self._indices.setdefault(id(value), len(self._indices)))
        return is_new

    def _add_module(self, module: Module, path: str) -> None:
        if not self._is_new(module):
            return
        state = vars(module)
        if not has_no_hooks(module, True) or not all(map(is_noop_hook, state[FORWARD_HOOKS_KEY].values())):
            raise NotImplementedError(f"{path} has a hook")
        if overrides_forward(module) or is_compiled(module):
            raise NotImplementedError(f"{path} is compiled, or its forward is overridden on the instance")
        if self._is_new(type(module)):
            self._add_class(type(module), path)
        for name, value in state.items():
            if name not in _IGNORED_KEYS:
                self._items.append(name)
                self._add_value(value, module, path)
        for name, child in state[SUBMODULES_KEY].items():
            self._items.append(name)
            if child is not None:
                self._add_module(child, f"{path}.{name}")

    def _add_value(self, value: Any, module: Module, path: str) -> None:
        value_type, items = type(value), self._items
        if value_type in _SCALAR_TYPES:
            items.append(value)
        elif isinstance(value, dict):
            items.append(len(value))
            for key, item in value.items():
                items.append(key)
                self._add_value(item, module, path)
        elif isinstance(value, Tensor):
            self._add_tensor(value, path)
        elif isinstance(value, list | tuple | set):
            items.append(len(value))
            for item in value:
                self._add_value(item, module, path)
        elif value_type is FunctionType and module is not self._model:  # the model's own are wrappers of `generate`
            self._add_function(value, path)
        elif is_config(value):
            if self._is_new(value):
                self._add_value(vars(value), module, path)
        else:
            items.append((id(value_type), id(value)))

    def _add_tensor(self, tensor: Tensor, path: str) -> None:
        if type(tensor) not in (Parameter, Tensor):
            raise NotImplementedError(f"{path} has the tensor subclass {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise NotImplementedError(f"{path} has a sparse or nested tensor")
        if tensor.device != self._device:
            raise NotImplementedError(f"{path} has a tensor on {tensor.device}, and input_ids is on {self._device}")
        if (dtype := tensor.dtype).is_floating_point and dtype not in DTYPES:
            raise NotImplementedError(f"{path} has a {dtype} tensor")
        self._items.append((tensor.data_ptr(), dtype, tensor.shape, tensor.stride()))
        self.storages.append(tensor.untyped_storage())

    def _add_class(self, module_type: type, path: str) -> None:
        """Add each `forward` of the class, and the methods and global functions that they name."""
        if not module_type.__module__.startswith(_KNOWN_PACKAGES):
            raise NotImplementedError(f"{path} has the class {module_type.__module__}.{module_type.__name__}")
        self._items.append(module_type)
        pending = [vars(base)["forward"] for base in module_type.__mro__ if "forward" in vars(base)]
        visited_ids = set()
        while pending:
            if id(function := pending.pop()) in visited_ids:
                continue
            visited_ids.add(id(function))
            if isinstance(function, Module) and not overrides_forward(function):
                function = unwrap_hub_function(function)
            self._add_function(function, path)
            if hasattr(function, "__wrapped__"):
                pending.append(function.__wrapped__)
            elif inspect.isfunction(function) and _get_module_name(function) == module_type.__module__:
                names = function.__code__.co_names
                callees = (*map(function.__globals__.get, names), *(getattr(module_type, name, None) for name in names))
                pending += (callee for callee in callees if callable(callee) and not isinstance(callee, type))

    def _add_function(self, function: Any, path: str) -> None:
        module_name = _get_module_name(function)
        if not f"{module_name}.".startswith(_KNOWN_FUNCTION_PACKAGES):
            raise NotImplementedError(f"{path} calls {getattr(function, '__qualname__', function)}, from {module_name}")
        self._items.append(function)


def _get_module_name(function: Any) -> str | None:
    """`functools.wraps` copies `__module__`, so it does not tell whose code a Python function is."""
    return (
        function.__globals__.get("__name__") if inspect.isfunction(function) else getattr(function, "__module__", None)
    )

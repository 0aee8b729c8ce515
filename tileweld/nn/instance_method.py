"""A method stored on one module instance, so that the module keeps its exact class."""

import copy
import inspect
import weakref
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

from torch.nn import Module


class InstanceMethod:
    """A bound method that references its module weakly, because a reference cycle would delay freeing the weights."""

    def __init__(self, name: str, function: Callable[..., Any], module: Module) -> None:
        self.__name__, self.__func__, self._module_reference = name, function, weakref.ref(module)

    @property
    def __self__(self) -> Module:
        module = self._module_reference()
        if module is None:
            raise ReferenceError(f"{self.__name__} is bound to a patched module that was deleted")
        return module

    @property
    def __code__(self) -> CodeType:
        return self.__func__.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.__func__, self.__self__))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "InstanceMethod":
        return InstanceMethod(self.__name__, self.__func__, copy.deepcopy(self.__self__, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__name__)

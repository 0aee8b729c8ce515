"""Kernel arguments whose type tells the compiler how to specialize on them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tileweld.planning.symbolic import Symbol


class DynamicInt(int):
    """An integer argument on whose value the kernel is never specialized, such as a row count."""

    divisor: int  # the compiler may assume that it divides the value

    def __new__(cls, value: int, divisor: int = 1) -> Any:
        if isinstance(value, Symbol):
            return value.with_hint(cls(value.hint, divisor))
        result = super().__new__(cls, value)
        result.divisor = divisor
        return result


class ConstexprInt(int):
    """A compile-time constant inside a tuple argument."""


@dataclass(frozen=True)
class TmaDescriptor:
    """A TMA descriptor argument: TMA copies boxes of shape `block` between `view` and shared memory of `layout`."""

    view: Tensor
    block: tuple[int, ...]
    layout: Any

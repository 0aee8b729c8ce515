"""Creates meta tensors, and classifies their memory layouts."""

import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from tileweld.planning.symbolic_view import SymbolicView

_is_symbolic = ContextVar("is_symbolic", default=False)


class TensorLayout(NamedTuple):
    """What a plan depends on in a real tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int  # of its address from a multiple of 16 bytes, in elements


def is_view(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor | SymbolicView)


def get_element_span(view: Tensor) -> int:
    """Return the number of storage elements from the view's first element to its last, inclusive."""
    return _get_element_span(view.shape, view.stride())


def _get_element_span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def get_distinct_bytes(view: Tensor) -> int:
    """Return the size of `view` without its broadcast dimensions."""
    return math.prod(size for size, stride in zip(view.shape, view.stride(), strict=True) if stride) * view.itemsize


def classify_layout(view: Tensor) -> str:
    """Return "row" or "column" (major), prefixed "unaligned-" unless each starts on 16 bytes, or else "strided"."""
    classify = _classify_strides.__wrapped__ if isinstance(view, SymbolicView) else _classify_strides
    return classify(view.shape, view.stride(), view.storage_offset(), view.itemsize)


@functools.lru_cache(maxsize=1024)
def _classify_strides(shape: tuple[int, ...], strides: tuple[int, ...], offset: int, itemsize: int) -> str:
    axes = list(zip(shape, strides, strict=True))
    for name, (size, stride) in zip(("row", "column"), reversed(axes), strict=False):
        if stride == 1 and size > 1:
            outer_strides = [stride for size, stride in axes if size > 1]
            outer_strides.remove(1)
            is_aligned = all(elements * itemsize % 16 == 0 for elements in (offset, *outer_strides))
            return name if is_aligned else f"unaligned-{name}"
    return "strided"


@contextmanager
def use_symbolic_views() -> Iterator[None]:
    """Make `allocate_temporary` return a SymbolicView on this thread."""
    token = _is_symbolic.set(True)
    try:
        yield
    finally:
        _is_symbolic.reset(token)


def allocate_temporary(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if _is_symbolic.get():
        return SymbolicView.allocate(shape, dtype)
    return torch.empty(shape, dtype=dtype, device="meta")


def get_view_key(view: Tensor) -> tuple[Any, ...]:
    """Return a key that is equal for views of the same elements in the same order."""
    return view.untyped_storage(), view.storage_offset(), view.shape, view.stride()


def get_flat_storage(view: Tensor) -> Tensor:
    return view.as_strided((view.untyped_storage().nbytes() // view.itemsize,), (1,), 0)


def get_layout(tensor: Tensor) -> TensorLayout:
    dtype = tensor.dtype
    return TensorLayout(tensor.shape, tensor.stride(), dtype, tensor.data_ptr() % 16 // dtype.itemsize)


def replace_sizes(layouts: Iterable[TensorLayout | None], sizes: Iterable[Any]) -> list[Any]:
    """Return `layouts` with `sizes`: the first one's shape, then its strides, then those of the next."""
    remaining_sizes = iter(sizes)

    def replace_layout(layout: TensorLayout) -> TensorLayout:
        shape, strides = (tuple(islice(remaining_sizes, len(layout.shape))) for _ in range(2))
        return layout._replace(shape=shape, strides=strides)

    return [layout and replace_layout(layout) for layout in layouts]


def make_view(layout: TensorLayout) -> Tensor:
    shape, strides, dtype, offset = layout
    return allocate_temporary((offset + _get_element_span(shape, strides),), dtype).as_strided(shape, strides, offset)


def to_meta_tensor(tensor: Tensor) -> Tensor:
    return make_view(get_layout(tensor))

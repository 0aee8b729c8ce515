"""Views and allocations of meta tensors in the shapes that kernels take. Nothing here moves data."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tileweld.planning.layouts import allocate_temporary
from tileweld.sizes import round_up


def merge_dims[View: (Tensor, Tensor | None)](views: Sequence[View], kept_ndim: int, min_ndim: int = 0) -> list[View]:
    """Merge the dimensions before the last `kept_ndim` of equally shaped `views`, wherever all their strides allow it.

    Dimensions of size 1 among those are dropped, then prepended until there are `min_ndim` dimensions.
    """
    tensors = [view for view in views if view is not None]
    shape, all_strides = tensors[0].shape, [view.stride() for view in tensors]
    dims: list[tuple[int, list[int]]] = []  # (size, each tensor's stride)
    for dim, size in enumerate(shape):
        strides = [tensor_strides[dim] for tensor_strides in all_strides]
        if dim >= len(shape) - kept_ndim:
            dims.append((size, strides))
        elif size == 1:
            continue
        elif dims and dims[-1][1] == [stride * size for stride in strides]:
            dims[-1] = (dims[-1][0] * size, strides)
        else:
            dims.append((size, strides))
    dims = [(1, [0] * len(tensors))] * (min_ndim - len(dims)) + dims
    sizes = [size for size, _ in dims]
    merged = (view.as_strided(sizes, [strides[index] for _, strides in dims]) for index, view in enumerate(tensors))
    return [view if view is None else next(merged) for view in views]


def get_aligned_width(width: int) -> int:
    """Return a row pitch that starts long rows on 128-byte boundaries. TMA is a third slower otherwise."""
    return round_up(width, 64 if width > 256 else 8)


def allocate_aligned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a temporary whose rows have the pitch of `get_aligned_width`."""
    *outer_shape, width = shape
    return allocate_temporary((*outer_shape, get_aligned_width(width)), dtype)[..., :width]


def try_view(view: Tensor, shape: Sequence[int]) -> Tensor | None:
    """Return `view.view(shape)`, or None if the strides do not allow it."""
    try:
        return view.view(shape)
    except RuntimeError:
        return None


def get_memory_order(view: Tensor) -> list[int]:
    """Return the dimensions from the largest stride to the smallest."""
    return sorted(range(view.ndim), key=lambda dim: -view.stride()[dim])

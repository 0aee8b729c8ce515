"""A substitute for a meta tensor whose sizes, strides and offset may be symbols. Its views follow PyTorch's rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tileweld.planning.symbolic import get_minimum


@dataclass(eq=False)
class SymbolicStorage:
    byte_count: Any

    def nbytes(self) -> Any:
        return self.byte_count


def get_dense_strides(shape: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """Return the strides of a tensor without gaps, whose dimensions from outermost to innermost are `order`."""
    strides, stride = [1] * len(shape), 1
    for dim in reversed(order):
        strides[dim], stride = stride, stride * shape[dim]
    return strides


def _unpack_sizes(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """PyTorch's methods take sizes either as one sequence or as separate arguments."""
    return tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments


class SymbolicView:
    """The part of `Tensor`'s interface that planning uses."""

    device, is_nested = torch.device("meta"), False

    def __init__(
        self, storage: SymbolicStorage, dtype: torch.dtype, shape: Sequence[Any], strides: Sequence[Any], offset: Any
    ) -> None:
        self._storage, self._strides, self._offset = storage, tuple(strides), offset
        self.dtype, self.itemsize, self.shape, self.ndim = dtype, dtype.itemsize, tuple(shape), len(shape)

    @classmethod
    def allocate(cls, shape: Sequence[Any], dtype: torch.dtype, strides: Sequence[Any] | None = None) -> Any:
        """Return a view of all of a new storage. `strides` must be dense, and default to row-major."""
        storage = SymbolicStorage(math.prod(shape) * dtype.itemsize)
        return cls(storage, dtype, shape, strides or get_dense_strides(shape, range(len(shape))), 0)

    def new_empty(self, shape: Sequence[Any], dtype: torch.dtype | None = None) -> Any:
        return self.allocate(shape, dtype or self.dtype)

    def new_empty_strided(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> Any:
        return self.allocate(shape, dtype, strides)

    def untyped_storage(self) -> SymbolicStorage:
        return self._storage

    def storage_offset(self) -> Any:
        return self._offset

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def numel(self) -> Any:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Any:
        return self.numel() * self.itemsize

    def __len__(self) -> int:
        """Python requires an `int`, so this specializes the plan. Use `shape[0]` for a row count."""
        return int(self.shape[0])

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_contiguous(self) -> bool:
        dims = zip(self.shape, self._strides, get_dense_strides(self.shape, range(self.ndim)), strict=True)
        return all(stride == dense_stride or size == 1 for size, stride, dense_stride in dims)

    def as_strided(self, shape: Sequence[Any], strides: Sequence[Any], offset: Any = None) -> "SymbolicView":
        return SymbolicView(self._storage, self.dtype, shape, strides, self._offset if offset is None else offset)

    def permute(self, *order: Any) -> "SymbolicView":
        order = _unpack_sizes(order)
        return self.as_strided([self.shape[dim] for dim in order], [self._strides[dim] for dim in order])

    def movedim(self, source: int, destination: int) -> "SymbolicView":
        order = list(range(self.ndim))
        order.insert(destination % self.ndim, order.pop(source))
        return self.permute(order)

    def squeeze(self, dims: Sequence[int]) -> "SymbolicView":
        return self.permute([dim for dim in range(self.ndim) if dim not in dims or self.shape[dim] != 1])

    @property
    def T(self) -> "SymbolicView":
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> "SymbolicView":
        return self.movedim(-1, -2)

    def expand(self, *sizes: Any) -> "SymbolicView":
        sizes = _unpack_sizes(sizes)
        if not self.ndim:  # PyTorch gives even a dimension of size 1 the stride 0
            return self.as_strided(sizes, [0] * len(sizes))
        view = self[(None,) * (len(sizes) - self.ndim)]
        shape = [size if new_size == -1 else new_size for size, new_size in zip(view.shape, sizes, strict=True)]
        dims = zip(view.shape, shape, view.stride(), strict=True)
        return self.as_strided(shape, [stride if size == new_size else 0 for size, new_size, stride in dims])

    def view(self, *sizes: Any) -> "SymbolicView":
        shape = list(_unpack_sizes(sizes))
        if -1 in shape:
            shape[shape.index(-1)] = self.numel() // -math.prod(shape)
        # Each run of dimensions that are contiguous with each other must be covered by whole new dimensions.
        runs: list[list[Any]] = []  # [element count, innermost stride], from the innermost run
        for size, stride in zip(self.shape[::-1], self._strides[::-1], strict=True):
            if runs and (stride == runs[-1][0] * runs[-1][1] or size == 1):
                runs[-1][0] *= size
            else:
                runs.append([size, stride])
        strides: list[Any] = []
        for element_count, stride in runs or [[1, 1]]:
            covered_count = 1
            while len(strides) < len(shape) and (covered_count < element_count or shape[-1 - len(strides)] == 1):
                strides.append(covered_count * stride)
                covered_count *= shape[-len(strides)]
            if covered_count != element_count:
                raise RuntimeError("the strides do not allow this view")
        if len(strides) != len(shape):
            raise RuntimeError("the element counts differ")
        return self.as_strided(shape, strides[::-1])

    def __getitem__(self, key: Any) -> "SymbolicView":
        """Index by None, an ellipsis, non-negative integers, and slices with non-negative bounds and no step."""
        indices = list(key) if isinstance(key, tuple) else [key]
        position = next((position for position, index in enumerate(indices) if index is ...), len(indices))
        indexed_count = sum(index is not None and index is not ... for index in indices)
        indices[position : position + 1] = [slice(None)] * (self.ndim - indexed_count)
        shape, strides, offset, dim = [], [], self._offset, 0
        for index in indices:
            if index is None:
                shape.append(1)
                strides.append(self.shape[dim] * self._strides[dim] if dim < self.ndim else 1)
                continue
            if isinstance(index, slice):
                start, stop = 0 if index.start is None else index.start, index.stop
                stop = self.shape[dim] if stop is None else get_minimum(stop, self.shape[dim])
                if index.step is not None or not 0 <= start <= stop:
                    raise NotImplementedError(f"unsupported slice of a symbolic view: {index}")
                shape.append(stop - start)
                strides.append(self._strides[dim])
            elif (start := index) < 0:
                raise NotImplementedError(f"unsupported index of a symbolic view: {index}")
            offset, dim = offset + start * self._strides[dim], dim + 1
        return self.as_strided(shape, strides, offset)

"""Strided matrices and vectors as kernel arguments, and masked loads and stores of their tiles.

`batch_coords` is (flat batch index, batch sizes), or () for a matrix without batch dimensions.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tileweld.planning.arguments import DynamicInt
from tileweld.planning.symbolic import get_hint
from tileweld.sizes import get_alignment


class Matrix(NamedTuple):
    """A batch of strided matrices. The batch sizes are a separate argument, which a launch's matrices share."""

    pointer: Any
    batch_strides: tuple[int, ...]
    rows: Any
    cols: Any
    row_stride: int
    col_stride: int


class Vector(NamedTuple):
    """A strided vector."""

    pointer: Any
    size: int
    stride: int


def make_matrix(view: Tensor | None, vector_width: int | None = None) -> Matrix | None:
    """Describe `view` to a kernel, with only the stride alignment that vectorized accesses can use.

    Triton gives each thread as many consecutive elements as alignment allows, even where the bounds mask forces scalar
    accesses. Each of those would then use an eighth of a sector. `vector_width` limits the elements per access, and
    defaults to what the mask at the end of a row allows.
    """
    if view is None:
        return None
    *batch_strides, row_stride, col_stride = (
        stride if size > 1 else 0 for size, stride in zip(view.shape, view.stride(), strict=True)
    )
    rows, cols = view.shape[-2:]
    # Only the contiguous axis's size affects vectorization. Specializing on the other would cause needless compiles.
    rows, cols = (rows if row_stride == 1 else DynamicInt(rows)), (cols if col_stride == 1 else DynamicInt(cols))
    if col_stride == 1:
        row_stride = _limit_alignment(row_stride, vector_width or cols)
    elif row_stride == 1:
        col_stride = _limit_alignment(col_stride, rows)
    batch_strides = [DynamicInt(1) if stride == 1 else stride for stride in batch_strides]
    return Matrix(view, tuple(batch_strides), rows, cols, row_stride, col_stride)


def _limit_alignment(stride: int, vector_width: int) -> int:
    return stride if stride == 1 else DynamicInt(stride, get_alignment(stride, vector_width))


def make_coaligned_matrices(*views: Tensor | None) -> list[Matrix | None]:
    """Give all `views` the vector width of the least aligned one, so that their tiles share a register layout."""
    widths = (_get_vector_width(view) for view in views if view is not None and view.stride(-1) == 1)
    vector_width = min(widths, default=None)
    return [make_matrix(view, vector_width) for view in views]


def _get_vector_width(view: Tensor) -> int:
    outer_strides = (stride for size, stride in zip(view.shape[:-1], view.stride(), strict=False) if size > 1)
    return 1 if view.storage_offset() * view.itemsize % 16 else get_alignment(view.shape[-1], *outer_strides)


def make_matrices_for_shared_mask(*views: Tensor | None) -> list[Matrix | None]:
    """Describe `views` to a kernel that masks them all by the first one's sizes.

    Those sizes are specialized along every view's contiguous axis, or the mask would prevent vectorization.
    """
    first, *others = map(make_matrix, views)
    assert first is not None
    for other in filter(None, others):
        sizes = {"rows": other.rows, "cols": other.cols}
        first = first._replace(**{axis: size for axis, size in sizes.items() if type(get_hint(size)) is int})
    return [first, *others]


def make_vector(view: Tensor | None) -> Vector | None:
    return None if view is None else Vector(view, view.shape[0], view.stride(0))


def get_batch_sizes(view: Tensor) -> tuple[DynamicInt, ...]:
    return tuple(map(DynamicInt, view.shape[:-2]))


@triton.jit
def wait_for_dependencies(USE_PDL: tl.constexpr, should_wait: "tl.tensor | bool" = True) -> None:
    """Programmatic dependent launch: wait for the previous kernel to finish, then let the next one start.

    A kernel calls this before it accesses memory, so only its launch and address arithmetic overlap the previous one.
    """
    if USE_PDL:
        if should_wait:
            tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def wait_at_exit(USE_PDL: tl.constexpr) -> None:
    """End a kernel that may not have waited at entry, so that its completion implies that of all earlier kernels."""
    wait_for_dependencies(USE_PDL, tl.program_id(0) == tl.num_programs(0) - 1)


@triton.jit
def get_batch_offset(matrix: "Matrix", batch_coords: "tuple") -> "tl.tensor":
    offset = 0
    if len(matrix.batch_strides) > 0:
        batch_index, batch_sizes = batch_coords
        for dim in tl.static_range(len(matrix.batch_strides) - 1, 0, -1):
            offset += batch_index % batch_sizes[dim] * matrix.batch_strides[dim]
            batch_index //= batch_sizes[dim]
        offset += batch_index * matrix.batch_strides[0]
    return offset


@triton.jit
def get_row_offsets(matrix: "Matrix", batch_coords: "tuple", rows: "tl.tensor") -> "tl.tensor":
    """Return the offset of each row's first element, with shape [len(rows), 1]."""
    offsets = rows[:, None] * matrix.row_stride
    if len(matrix.batch_strides) > 0:
        offsets += get_batch_offset(matrix, batch_coords)
    return offsets


@triton.jit
def get_bounds_mask(matrix: "Matrix", rows: "tl.tensor", cols: "tl.tensor") -> "tl.tensor":
    return (rows[:, None] < matrix.rows) & (cols[None, :] < matrix.cols)


@triton.jit
def get_addresses(matrix: "Matrix", batch_coords: "tuple", rows: "tl.tensor", cols: "tl.tensor") -> "tl.tensor":
    return matrix.pointer + (get_row_offsets(matrix, batch_coords, rows) + cols[None, :] * matrix.col_stride)


@triton.jit
def load_operand(matrix: "Matrix", batch_coords: "tuple", rows: "tl.tensor", cols: "tl.tensor") -> "tl.tensor":
    """Load a tile in the matrix's dtype, with zeros out of bounds."""
    return tl.load(get_addresses(matrix, batch_coords, rows, cols), get_bounds_mask(matrix, rows, cols), 0.0)


@triton.jit
def load(matrix: "Matrix", batch_coords: "tuple", rows: "tl.tensor", cols: "tl.tensor") -> "tl.tensor":
    """Load a tile as float32, with zeros out of bounds."""
    return load_operand(matrix, batch_coords, rows, cols).to(tl.float32)


@triton.jit
def load_vector(vector: "Vector", indices: "tl.tensor") -> "tl.tensor":
    """Load elements as float32, with zeros out of bounds."""
    return tl.load(vector.pointer + indices * vector.stride, indices < vector.size, 0.0).to(tl.float32)


@triton.jit
def store(
    matrix: "Matrix | None", batch_coords: "tuple", rows: "tl.tensor", cols: "tl.tensor", tile: "tl.tensor"
) -> None:
    """Store the in-bounds part of `tile`, converted to the matrix's dtype."""
    if matrix is not None:
        tl.store(
            get_addresses(matrix, batch_coords, rows, cols),
            tile.to(matrix.pointer.dtype.element_ty),
            get_bounds_mask(matrix, rows, cols),
        )


@triton.jit
def store_column_sums(matrix: "Matrix | None", row: "tl.tensor", cols: "tl.tensor", tile: "tl.tensor") -> None:
    """Store the column sums of `tile` in one row of `matrix`."""
    if matrix is not None:
        sums = tl.sum(tile, 0).to(matrix.pointer.dtype.element_ty)
        tl.store(matrix.pointer + (row * matrix.row_stride + cols * matrix.col_stride), sums, cols < matrix.cols)

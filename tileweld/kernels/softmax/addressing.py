"""Indices, masks, loads and stores for a tile of rows, shared by the softmax and cross-entropy kernels.

Rows whose length is not a multiple of 8 start between 16-byte boundaries. With `align_rows`, column indices count from
the boundary before each row, so that its interior still moves in 16-byte vectors. The vectors at its two ends overlap
the neighboring rows. They are loaded whole, but stored element by element, as a separate edge tile of 16 columns.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tileweld.kernels.common import tiles
from tileweld.kernels.common.tiles import Matrix


class SoftmaxOperands(NamedTuple):
    input: Matrix  # the logits in forward, and forward's output in backward
    grad_output: Matrix | None = None  # None in forward
    mask: Matrix | None = None
    out: Matrix | None = None
    unscaled_grad: Matrix | None = None  # dx before `scale`, which is the gradient of an additive mask
    scale: float | None = None
    log: bool = False
    causal: bool = False
    align_rows: bool = False
    threads_per_row: int | None = None  # for short unaligned rows; None leaves the layout to Triton
    is_column_major: bool = False  # with `causal`: each vector of `input` holds one column of 8 rows


class RowTile(NamedTuple):
    """The rows that a program works on, all in one matrix of the batch."""

    batch_index: Any
    batch_sizes: tuple[Any, ...]
    rows: Any


class ColumnWindow(NamedTuple):
    """A range of columns of a `RowTile`."""

    cols: Any
    store_mask: Any  # true for each element of a row in exactly one window
    load_mask: Any  # whole vectors, which may include elements of other rows or above the causal diagonal
    valid_mask: Any  # the loaded elements that belong to the row's softmax


@triton.jit
def get_row_tile(
    tile_index: "tl.tensor", batch_sizes: "tuple", num_m_tiles: "tl.tensor", BLOCK_M: tl.constexpr
) -> "RowTile":
    if len(batch_sizes) > 0:
        batch_index = tile_index // num_m_tiles
        m_tile = tile_index % num_m_tiles
    else:
        batch_index = 0
        m_tile = tile_index
    return RowTile(batch_index, batch_sizes, tl.cast(m_tile, num_m_tiles.dtype) * BLOCK_M + tl.arange(0, BLOCK_M))


@triton.jit
def get_row_offsets(matrix: "Matrix", tile: "RowTile") -> "tl.tensor":
    return tiles.get_row_offsets(matrix, (tile.batch_index, tile.batch_sizes), tile.rows)


@triton.jit
def get_first_col(operands: "SoftmaxOperands", tile: "RowTile") -> "tl.tensor":
    """Return the column index of each row's first element."""
    return (get_row_offsets(operands.input, tile) % 8).to(tl.int32) if operands.align_rows else 0


@triton.jit
def get_window(
    operands: "SoftmaxOperands", tile: "RowTile", start: "tl.tensor", BLOCK_N: tl.constexpr, IS_EDGE: tl.constexpr
) -> "ColumnWindow":
    """Return the BLOCK_N columns from `start` or, with IS_EDGE, the vectors at the two ends of each row."""
    width = operands.input.cols
    cols = start + tl.arange(0, BLOCK_N)[None, :]
    row_mask = tile.rows[:, None] < operands.input.rows
    first_col = get_first_col(operands, tile)
    if operands.align_rows:
        interior_start, interior_end = (first_col + 7) // 8 * 8, (first_col + width) // 8 * 8
        if IS_EDGE:
            cols = tl.where(cols < 8, cols, interior_end + cols - 8)
        valid_mask = row_mask & (cols >= first_col) & (cols < first_col + width)
        if IS_EDGE:
            load_mask = valid_mask
            store_mask = valid_mask & ((cols < interior_start) | (cols >= interior_end))
        else:
            load_mask = row_mask & (cols < (first_col + width + 7) // 8 * 8)
            store_mask = row_mask & (cols >= interior_start) & (cols < interior_end)
    else:
        store_mask = row_mask & (cols < width)
        load_mask = store_mask
        valid_mask = store_mask
    if operands.causal:
        diagonal_offset = (width - operands.input.rows + 1) + first_col
        last_rows = tile.rows // 8 * 8 + 7 if operands.is_column_major else tile.rows
        load_mask &= cols < (last_rows[:, None] + diagonal_offset + 7) // 8 * 8  # whole vectors
        valid_mask &= cols < tile.rows[:, None] + diagonal_offset
    return ColumnWindow(cols, store_mask, load_mask, valid_mask)


@triton.jit
def get_addresses(operands: "SoftmaxOperands", matrix: "Matrix", tile: "RowTile", cols: "tl.tensor") -> "tl.tensor":
    offsets = get_row_offsets(matrix, tile)
    if operands.align_rows:
        offsets = offsets // 8 * 8
    return matrix.pointer + (offsets + cols * matrix.col_stride)


@triton.jit
def _to_thread_order(x: "tl.tensor", THREADS_PER_ROW: tl.constexpr) -> "tl.tensor":
    """Reorder `x` to the first THREADS_PER_ROW columns of every row, then the next THREADS_PER_ROW, and so on.

    Triton assigns threads in that order, so this sets how many threads share a row and take part in its reductions.
    """
    segments = x.reshape(x.shape[0], x.shape[1] // THREADS_PER_ROW, THREADS_PER_ROW).permute(1, 0, 2)
    return segments.reshape(x.numel // THREADS_PER_ROW, THREADS_PER_ROW)


@triton.jit
def _get_thread_order_addresses(
    matrix: "Matrix", tile: "RowTile", BLOCK_N: tl.constexpr, THREADS_PER_ROW: tl.constexpr
) -> "tl.tensor":
    """Unlike `_to_thread_order(get_addresses(...))`, this keeps contiguity visible to Triton's axis analysis."""
    segment_offsets = tl.arange(0, BLOCK_N // THREADS_PER_ROW)[None, :] * THREADS_PER_ROW * matrix.col_stride
    segment_starts = _to_thread_order(matrix.pointer + get_row_offsets(matrix, tile) + segment_offsets, 1)
    return segment_starts + tl.arange(0, THREADS_PER_ROW)[None, :] * matrix.col_stride


@triton.jit
def load_window(
    operands: "SoftmaxOperands", matrix: "Matrix", tile: "RowTile", window: "ColumnWindow", other: "float"
) -> "tl.tensor":
    if operands.threads_per_row is None:
        x = tl.load(get_addresses(operands, matrix, tile, window.cols), window.load_mask, other)
    else:
        addresses = _get_thread_order_addresses(matrix, tile, window.cols.shape[1], operands.threads_per_row)
        x = tl.load(addresses, _to_thread_order(window.load_mask, operands.threads_per_row), other)
        x = x.reshape(window.cols.shape[1] // operands.threads_per_row, tile.rows.shape[0], operands.threads_per_row)
        x = x.permute(1, 0, 2).reshape(window.load_mask.shape)
    return x


@triton.jit
def store_window(
    operands: "SoftmaxOperands", matrix: "Matrix | None", tile: "RowTile", window: "ColumnWindow", x: "tl.tensor"
) -> None:
    if matrix is not None:
        x = x.to(matrix.pointer.dtype.element_ty)
        if operands.threads_per_row is None:
            tl.store(get_addresses(operands, matrix, tile, window.cols), x, window.store_mask)
        else:
            addresses = _get_thread_order_addresses(matrix, tile, window.cols.shape[1], operands.threads_per_row)
            x = _to_thread_order(x, operands.threads_per_row)
            tl.store(addresses, x, _to_thread_order(window.store_mask, operands.threads_per_row))

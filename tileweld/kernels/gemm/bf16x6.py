"""bf16x6 emulation of float32 on tensor cores: the arithmetic that both kernels share.

A float32 times 2**16 is exactly the sum of three bfloat16 components (high, middle, low), even if it is subnormal. Of
the nine products of two operands' components, three are below float32's rounding error. The other six MMAs are faster
than float32 FMA instructions.

The scale makes huge values overflow, which leaves the accumulator non-finite. Such a tile is recomputed with float32
instructions. That is slow, so each kernel first checks whether NaN or infinite inputs explain the accumulator.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tileweld.kernels.common import tiles
from tileweld.kernels.gemm.scheduler import TileIndices, TileScheduler
from tileweld.kernels.gemm.summation import add_compensated

MMA_COUNT = 6  # per K tile


class SelectedMatrix(NamedTuple):
    """One matrix of a batch, selected at run time."""

    pointer: Any
    row_count: Any
    col_count: Any
    row_stride: Any
    col_stride: Any


@triton.jit
def _truncate_to_bfloat16(bits: "tl.tensor") -> "tuple":
    """Return the upper 16 of `bits` as a bfloat16 and as a float32. A cast would use the slow conversion unit."""
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), (bits & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def split_float32(value: "tl.tensor") -> "tuple":
    """Return the (high, middle, low) bfloat16 components of value * 2**16."""
    remainder = value * 2.0**16
    high, rounded = _truncate_to_bfloat16(remainder.to(tl.int32, bitcast=True) + 0x8000)
    remainder -= rounded
    middle, rounded = _truncate_to_bfloat16(remainder.to(tl.int32, bitcast=True) + 0x8000)
    return high, middle, _truncate_to_bfloat16((remainder - rounded).to(tl.int32, bitcast=True))[0]


@triton.jit
def remove_scale(acc: "tl.tensor") -> "tl.tensor":
    return acc * 2.0**-32


@triton.jit
def has_nonfinite(tile: "tl.tensor") -> "tl.tensor":
    return tl.sum(tl.sum(tile * 0.0, 1), 0) != 0.0


@triton.jit
def get_signs(tile: "tl.tensor") -> "tl.tensor":
    """Return -1, 0 or 1 for each element. A NaN gives 0."""
    return tl.where(tile > 0.0, 1.0, tl.where(tile < 0.0, -1.0, 0.0))


@triton.jit
def _select_value(values: "tuple", index: "tl.tensor") -> "tl.tensor":
    """Return values[index], for an `index` that is not a constant."""
    value = values[0]
    for candidate in tl.static_range(1, len(values)):
        value = tl.where(index == candidate, values[candidate], value)
    return value


@triton.jit
def select_matrix(matrices: "tuple", index: "tl.tensor", batch: "tuple") -> "SelectedMatrix":
    return SelectedMatrix(
        _select_value([matrix.pointer + tiles.get_batch_offset(matrix, batch) for matrix in matrices], index),
        _select_value([matrix.rows for matrix in matrices], index),
        _select_value([matrix.cols for matrix in matrices], index),
        _select_value([matrix.row_stride for matrix in matrices], index),
        _select_value([matrix.col_stride for matrix in matrices], index),
    )


@triton.jit
def recompute_tile(
    acc: "tl.tensor",
    a_operands: "tuple",
    b_operands: "tuple",
    b_index: "tl.tensor",
    indices: "TileIndices",
    scheduler: "TileScheduler",
    split_index: "tl.tensor",
    BLOCK_K: tl.constexpr,
) -> "tl.tensor":
    """Return `acc` recomputed with float32 instructions. K segment i is a_operands[i] @ b_operands[b_index + i]."""
    batch, rows, cols = indices
    acc = tl.where(scheduler.params.k_tiles < 0, acc, 0.0)  # zeros in the layout of `acc`; another layout would spill
    addend = acc
    k_ranges = ()
    for index in tl.static_range(len(a_operands)):
        k_ranges += (scheduler.get_k_range(scheduler.params, split_index, index),)
    for k_segment in range(len(a_operands)):
        a = select_matrix(a_operands, k_segment, batch)
        b = select_matrix(b_operands, b_index + k_segment, batch)
        k_stop = _select_value([k_range[1] for k_range in k_ranges], k_segment) * BLOCK_K
        k_stop = tl.minimum(k_stop, tl.minimum(a.col_count, b.row_count))
        for k in range(_select_value([k_range[0] for k_range in k_ranges], k_segment) * BLOCK_K, k_stop):
            a_column = tl.load(a.pointer + (rows * a.row_stride + k * a.col_stride), rows < a.row_count, 0.0)[:, None]
            b_row = tl.load(b.pointer + (k * b.row_stride + cols * b.col_stride), cols < b.col_count, 0.0)[None, :]
            addend += a_column * b_row
            if (k_stop - k) % 16 == 1:
                acc, addend = add_compensated(acc, addend)
    return acc

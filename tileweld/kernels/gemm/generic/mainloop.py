"""The generic kernel's mainloop, and its MMA step in each native precision."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tileweld.kernels.common import tiles
from tileweld.kernels.common.tiles import Matrix
from tileweld.kernels.gemm.scheduler import TileIndices, TileScheduler
from tileweld.kernels.gemm.summation import add_compensated
from tileweld.kernels.norm import rows as row_math
from tileweld.kernels.norm.rows import RowNorm


class GenericGemmConstants(NamedTuple):
    block_m: int
    block_n: int  # of each B operand
    block_k: int
    num_k_slices: int  # warps or threads that each take a slice of the K tile, where M and N are too small to divide
    num_stages: int
    num_n_segments: int  # Triton 3.6 cannot take the length of a tuple that contains None
    norm_block_k: int  # of the pass for the row statistics; 0 without a norm, or if one K tile holds whole rows
    prefetch_line_count: int  # cache lines along K to prefetch into L2
    line_size: int  # elements of B per cache line
    is_b_row_major: bool  # set only if prefetching
    has_norm: bool
    has_slice_per_thread: bool


class GenericMainloop(NamedTuple):
    """The kernel argument that selects the arithmetic. All fields are compile-time constants."""

    run: Any  # a jitted function with the signature of `run_mainloop`
    mma: Any  # a jitted function of (a_tile, b_tile, acc) that returns a_tile @ b_tile + acc
    is_compensated: bool = False  # Kahan summation across K tiles
    loads_bias_late: bool = False  # after the mainloop, which has no registers to hold it
    minimizes_registers: bool = False  # by loading the K of one MMA instruction per iteration, not a K tile


@triton.jit
def mma_native(a_tile: "tl.tensor", b_tile: "tl.tensor", acc: "tl.tensor") -> "tl.tensor":
    return tl.dot(a_tile, b_tile, acc)


@triton.jit
def mma_ieee(a_tile: "tl.tensor", b_tile: "tl.tensor", acc: "tl.tensor") -> "tl.tensor":
    return tl.dot(a_tile, b_tile, acc, input_precision="ieee")


@triton.jit
def _round_to_tf32(tile: "tl.tensor") -> "tl.tensor":
    """Tensor cores truncate their inputs, which gives more than twice the error of cuBLAS, which rounds them."""
    rounded = (tile.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(tile == tile, rounded.to(tl.float32, bitcast=True), tile)


@triton.jit
def mma_tf32(a_tile: "tl.tensor", b_tile: "tl.tensor", acc: "tl.tensor") -> "tl.tensor":
    return tl.dot(_round_to_tf32(a_tile), _round_to_tf32(b_tile), acc, input_precision="tf32")


@triton.jit
def _accumulate_k_tile(
    acc: "tl.tensor",
    compensation: "tl.tensor",
    a_tile: "tl.tensor",
    b_tile: "tl.tensor",
    mainloop: "GenericMainloop",
    constants: "GenericGemmConstants",
) -> "tuple":
    if constants.num_k_slices > 1:
        SLICE_K: tl.constexpr = constants.block_k // constants.num_k_slices
        a_tile = a_tile.reshape(constants.block_m, constants.num_k_slices, SLICE_K).permute(1, 0, 2)
        b_tile = b_tile.reshape(constants.num_k_slices, SLICE_K, constants.block_n)
    if mainloop.is_compensated:
        acc, compensation = add_compensated(acc, mainloop.mma(a_tile, b_tile, compensation))
    else:
        acc = mainloop.mma(a_tile, b_tile, acc)
    return acc, compensation


@triton.jit
def _accumulate_k_segment(
    accs: "tuple",
    a: "Matrix",
    b_operands: "tuple",
    norm: "RowNorm | None",
    statistics: "tuple",
    indices: "TileIndices",
    k_range: "tuple",
    mainloop: "GenericMainloop",
    constants: "GenericGemmConstants",
) -> "tuple":
    """Return accs[i] + norm(a) @ b_operands[i] for each i, over the K tiles in `k_range`."""
    batch, rows, cols = indices
    compensations = [tl.zeros_like(initial_acc) for initial_acc in accs]
    STEP_K: tl.constexpr = 16 if mainloop.minimizes_registers else constants.block_k
    STEPS_PER_TILE: tl.constexpr = constants.block_k // STEP_K
    for step in tl.range(k_range[0] * STEPS_PER_TILE, k_range[1] * STEPS_PER_TILE, num_stages=constants.num_stages):
        k_indices = step * STEP_K + tl.arange(0, STEP_K)
        a_tile = tiles.load_operand(a, batch, rows, k_indices)
        b_tiles = [tiles.load_operand(b, batch, k_indices, cols) for b in b_operands]
        if constants.has_norm:
            affine = row_math.load_affine(norm, k_indices)
            if constants.norm_block_k > 0:
                normalized = row_math.normalize_tile(a_tile.to(tl.float32), statistics[0], statistics[1], affine)
            else:
                normalized = row_math.normalize_rows(a_tile.to(tl.float32), a, norm, rows, k_indices, affine)
            a_tile = tl.where(k_indices[None, :] < a.cols, normalized, 0.0).to(b_tiles[0].dtype)
        results = ()  # (acc, compensation) for each B operand
        for index in tl.static_range(len(accs)):
            results += (
                _accumulate_k_tile(accs[index], compensations[index], a_tile, b_tiles[index], mainloop, constants),
            )
        accs, compensations = [result[0] for result in results], [result[1] for result in results]
    return accs


@triton.jit
def accumulate(
    accs: "tuple",
    a: "Matrix",
    b_operands: "tuple",
    k_segments: "tuple",
    norm: "RowNorm | None",
    statistics: "tuple",
    indices: "TileIndices",
    scheduler: "TileScheduler",
    split_index: "tl.tensor",
    mainloop: "GenericMainloop",
    constants: "GenericGemmConstants",
) -> "tuple":
    """Return `accs` plus split `split_index` of every K segment."""
    k_range = scheduler.get_k_range(scheduler.params, split_index, 0)
    accs = _accumulate_k_segment(accs, a, b_operands, norm, statistics, indices, k_range, mainloop, constants)
    for index in tl.static_range(1, len(k_segments)):
        k_range = scheduler.get_k_range(scheduler.params, split_index, index)
        accs = _accumulate_k_segment(
            accs, k_segments[index].a, (k_segments[index].b,), None, (), indices, k_range, mainloop, constants
        )
    return accs


@triton.jit
def _reduce_k_slices(acc: "tl.tensor", constants: "GenericGemmConstants") -> "tl.tensor":
    if constants.has_slice_per_thread:
        acc = tl.sum(acc, 0)
    else:
        # `tl.split` gathers the warps' slices in one thread. `tl.sum` would exchange them with 8-way bank conflicts.
        LEVELS: tl.constexpr = constants.num_k_slices.bit_length() - 1
        acc = acc.permute(1, 2, 0).reshape((constants.block_m, constants.block_n) + (2,) * LEVELS)
        for _ in tl.static_range(LEVELS):
            even, odd = tl.split(acc)
            acc = even + odd
    return acc


@triton.jit
def run_mainloop(
    a: "Matrix",
    b_operands: "tuple",
    k_segments: "tuple",
    norm: "RowNorm | None",
    statistics: "tuple",
    indices: "TileIndices",
    scheduler: "TileScheduler",
    split_index: "tl.tensor",
    mainloop: "GenericMainloop",
    constants: "GenericGemmConstants",
) -> "Sequence":
    """Return a float32 accumulator of block_m x block_n for each of `b_operands`."""
    if constants.num_k_slices == 1:
        zeros = tl.zeros((constants.block_m, constants.block_n), tl.float32)
    else:
        zeros = tl.zeros((constants.num_k_slices, constants.block_m, constants.block_n), tl.float32)
    accs = [zeros for _ in b_operands]
    accs = accumulate(
        accs, a, b_operands, k_segments, norm, statistics, indices, scheduler, split_index, mainloop, constants
    )
    if constants.num_k_slices > 1:
        accs = [_reduce_k_slices(acc, constants) for acc in accs]
    return accs

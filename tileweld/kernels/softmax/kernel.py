"""The softmax kernels: single-pass, multi-CTA and two-pass. Each serves forward and backward."""

import triton
import triton.language as tl

from tileweld.kernels.common import tiles
from tileweld.kernels.softmax import slices
from tileweld.kernels.softmax.addressing import SoftmaxOperands, get_row_tile


@triton.jit
def softmax_single_pass_kernel(
    operands: "SoftmaxOperands",
    batch_sizes: "tuple",
    num_m_tiles: "int",
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program holds BLOCK_M whole rows in registers, and moves each byte once."""
    tiles.wait_for_dependencies(USE_PDL)
    tile = get_row_tile(tl.program_id(0), batch_sizes, num_m_tiles, BLOCK_M)
    registers, row_max, row_sum = slices.reduce_slice(operands, tile, 0, BLOCK_N)
    slices.store_slice(operands, tile, 0, registers, row_max, row_sum)


@triton.jit
def _pack_partial(split_max: "tl.tensor", split_sum: "tl.tensor") -> "tl.tensor":
    """Pack both statistics into one int64, so that they become visible atomically.

    0 means "not written". The bits are inverted, so only a pair of all-ones NaNs would pack to 0, and that becomes 1.
    """
    high_bits = split_max.to(tl.uint32, bitcast=True).to(tl.uint64) << 32
    packed = (high_bits | split_sum.to(tl.uint32, bitcast=True).to(tl.uint64)).to(tl.int64, bitcast=True) ^ -1
    return tl.where(packed == 0, 1, packed)


@triton.jit
def _unpack_partials(packed: "tl.tensor") -> "tuple":
    bits = packed ^ -1
    return (bits >> 32).to(tl.int32).to(tl.float32, bitcast=True), bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _merge_partials(split_max: "tl.tensor", split_sum: "tl.tensor", split_mask: "tl.tensor") -> "tuple":
    """Reduce [rows, splits] statistics to (row_max, row_sum)."""
    split_max = tl.where(split_mask, split_max, float("-inf"))
    row_max = tl.max(split_max, 1)
    return row_max, tl.sum(tl.where(split_mask, slices.rescale_sum(split_sum, split_max, row_max[:, None]), 0.0), 1)


@triton.jit
def clear_partials_kernel(
    packed_partials: "tl.tensor", size: "int", BLOCK_SIZE: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """One program zeroes BLOCK_SIZE of the partials that `softmax_multi_cta_kernel` polls."""
    tiles.wait_for_dependencies(USE_PDL)
    offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    tl.store(packed_partials + offsets, 0, offsets < size)


@triton.jit
def softmax_multi_cta_kernel(
    operands: "SoftmaxOperands",
    batch_sizes: "tuple",
    num_m_tiles: "int",
    packed_partials: "tl.tensor",
    num_splits: "int",
    max_poll_count: "int",
    BLOCK_N: tl.constexpr,
    NUM_THREADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program holds one of a row's `num_splits` slices in registers, and moves each byte once.

    A row's programs exchange their statistics through `packed_partials`, but CUDA does not guarantee that they are
    resident together. After `max_poll_count` polls, a program computes the missing partials itself and reloads its own
    slice. The result is bitwise the same, and the kernel cannot deadlock.
    """
    tiles.wait_for_dependencies(USE_PDL)
    own_split = tl.program_id(0) % num_splits
    row = tl.program_id(0) // num_splits
    tile = get_row_tile(row, batch_sizes, num_m_tiles, 1)
    packed_partials += row * num_splits
    # One element per thread makes each reduction span the CTA, so that all its warps take the same branch.
    splits = tl.arange(0, NUM_THREADS)[None, :]
    partials = tl.zeros((1, NUM_THREADS), tl.int64)
    registers = slices.make_empty_registers(BLOCK_N)
    polls_left = max_poll_count
    split = own_split
    while split >= 0:
        registers, split_max, split_sum = slices.reduce_slice(operands, tile, split * BLOCK_N, BLOCK_N)
        tl.atomic_xchg(packed_partials + split + tl.arange(0, 1), _pack_partial(split_max, split_sum), sem="relaxed")
        missing_split = split
        is_polling = split >= 0
        while is_polling:
            partials = tl.load(packed_partials + splits, splits < num_splits, 1, volatile=True)
            missing_split = tl.max(tl.where(partials == 0, splits, -1)).to(split.dtype)
            polls_left = tl.maximum(polls_left - 1, 0)
            is_polling = (missing_split >= 0) & (polls_left > 0)
        split = tl.where(missing_split >= 0, missing_split, tl.where(split == own_split, -1, own_split))
    partial_max, partial_sum = _unpack_partials(partials)
    row_max, row_sum = _merge_partials(partial_max, partial_sum, splits < num_splits)
    slices.store_slice(operands, tile, own_split * BLOCK_N, registers, row_max, row_sum)


@triton.jit
def softmax_two_pass_kernel(
    operands: "SoftmaxOperands",
    batch_sizes: "tuple",
    num_m_tiles: "int",
    packed_partials: "tl.tensor",
    num_splits: "int",
    tiles_per_split: "int",
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    IS_SECOND_PASS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program reads `tiles_per_split` consecutive tiles of BLOCK_M rows, once in each of two launches.

    The first launch writes their statistics to `packed_partials`. The second merges those and writes the output.
    """
    tiles.wait_for_dependencies(USE_PDL)
    split = tl.program_id(0) % num_splits
    tile_index = tl.program_id(0) // num_splits
    tile = get_row_tile(tile_index, batch_sizes, num_m_tiles, BLOCK_M)
    packed_partials += (tile_index * BLOCK_M + tl.arange(0, BLOCK_M)) * num_splits
    if IS_SECOND_PASS:
        splits = tl.arange(0, MAX_SPLITS)[None, :]
        partial_max, partial_sum = _unpack_partials(tl.load(packed_partials[:, None] + splits, splits < num_splits, 1))
        row_max, row_sum = _merge_partials(partial_max, partial_sum, splits < num_splits)
    else:
        row_max = tl.full((BLOCK_M,), float("-inf"), tl.float32)
        row_sum = tl.zeros((BLOCK_M,), tl.float32)
    for n_tile in range(split * tiles_per_split, split * tiles_per_split + tiles_per_split):
        registers, slice_max, slice_sum = slices.reduce_slice(operands, tile, n_tile * BLOCK_N, BLOCK_N)
        if IS_SECOND_PASS:
            slices.store_slice(operands, tile, n_tile * BLOCK_N, registers, row_max, row_sum)
        else:
            row_max, row_sum = slices.merge_statistics(row_max, row_sum, slice_max, slice_sum)
    if not IS_SECOND_PASS:
        tl.store(packed_partials + split, _pack_partial(row_max, row_sum))

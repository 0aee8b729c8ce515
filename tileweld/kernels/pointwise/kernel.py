"""The elementwise kernels."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileweld.kernels.common import tiles
from tileweld.kernels.common.tiles import Matrix
from tileweld.kernels.epilogue.device import add_summands, load_row_invariants, run_epilogue, store_column_sums
from tileweld.kernels.epilogue.params import EpilogueParams


class KSplits(NamedTuple):
    """The leading dimension of a split-K GEMM's partial results."""

    size: int
    stride: int


@triton.jit
def pointwise_kernel(
    input: "Matrix",
    epilogue: "EpilogueParams",
    splits: "KSplits | None",
    batch_sizes: "tuple",
    tile_counts: "tuple",
    wait_at_entry: "tl.tensor",
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SINGLE_GROUP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program applies the epilogue to every `group_count`-th tile of BLOCK_N columns, and moves each byte once.

    With `splits`, it first adds the partial results in a fixed order. Each group stores one row of partial column sums.

    Nsight Compute: padding unaligned rows uses 68% of each loaded sector, although the loads are coalesced.
    """
    m_tiles, n_tiles, group_count = tile_counts
    # An integer division takes over twenty instructions, which is significant beside a thread's few elements.
    group = 0 if SINGLE_GROUP else tl.program_id(0) // n_tiles
    n_tile = tl.program_id(0) - group * n_tiles
    cols = n_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    batch_index = group // group_count if len(batch_sizes) > 0 else 0
    batch_coords, first_m_tile = (batch_index, batch_sizes), group - batch_index * group_count
    tiles.wait_for_dependencies(USE_PDL, wait_at_entry != 0)
    row_invariants = load_row_invariants(epilogue, cols)
    column_accs = [tl.zeros((BLOCK_M, BLOCK_N), tl.float32) for _ in epilogue.column_sums]
    for m_tile in range(first_m_tile, m_tiles, group_count):
        rows = m_tile * BLOCK_M + tl.arange(0, BLOCK_M)
        acc = tiles.load(input, batch_coords, rows, cols)
        if splits is not None:
            addresses = tiles.get_addresses(input, batch_coords, rows, cols)
            for first_split in range(1, splits.size, 8):
                partials = ()
                for offset in tl.static_range(8):  # issues eight loads before the first use
                    load_mask = tiles.get_bounds_mask(input, rows, cols) & (first_split + offset < splits.size)
                    partials += (tl.load(addresses + (first_split + offset) * splits.stride, load_mask, 0.0),)
                for offset in tl.static_range(8):
                    acc += partials[offset]
        summands = run_epilogue(acc, None, row_invariants, epilogue, (batch_coords, rows, cols), n_tile)
        column_accs = add_summands(column_accs, summands)
    store_column_sums(column_accs, epilogue, group, cols)
    tiles.wait_at_exit(USE_PDL)


@triton.jit
def copy_integers_kernel(
    input: "Matrix",
    batch_sizes: "tuple",
    out: "tl.tensor",
    element_count: "tl.tensor",
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program gathers BLOCK integers into the contiguous `out`. An epilogue would round them to float32."""
    tiles.wait_for_dependencies(USE_PDL)
    flat_indices = tl.program_id(0).to(element_count.dtype) * BLOCK + tl.arange(0, BLOCK)
    rows = flat_indices // input.cols
    row_offsets = tiles.get_row_offsets(input, (rows[:, None] // input.rows, batch_sizes), rows % input.rows)
    indices = flat_indices[:, None]
    values = tl.load(input.pointer + (row_offsets + indices % input.cols * input.col_stride), indices < element_count)
    tl.store(out + indices, values, indices < element_count)

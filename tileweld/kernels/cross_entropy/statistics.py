"""The first pass of cross-entropy: online softmax statistics of each row, with the sums for label smoothing."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tileweld.kernels.common import tiles
from tileweld.kernels.common.activations import exp
from tileweld.kernels.common.tiles import Matrix
from tileweld.kernels.cross_entropy.options import CrossEntropyOptions, apply_softcap, load_class_weights
from tileweld.kernels.softmax import addressing
from tileweld.kernels.softmax.addressing import RowTile, SoftmaxOperands
from tileweld.kernels.softmax.slices import get_safe_max, rescale_sum


class CrossEntropyConstants(NamedTuple):
    block_m: int
    block_n: int
    num_stages: int
    group_size: int  # the elements of a row that one thread reduces to one running statistic
    max_splits: int  # the limit on programs per row in `partial_statistics_kernel`
    is_column_major: bool


class CrossEntropyGrid(NamedTuple):
    num_work_items: int  # tiles of rows or, with saved statistics, single tiles
    num_m_tiles: int  # per matrix of the batch
    num_n_tiles: int


class LogitStatistics(NamedTuple):
    """Reductions over logits x with class weights w. The last two are 0 without label smoothing."""

    row_max: Any
    row_sum: Any  # sum(exp(x - row_max))
    gap_sum: Any  # sum(w * (row_max - x))
    weight_sum: Any  # sum(w)


@triton.jit
def rebase_gap_sum(
    gap_sum: "tl.tensor", weight_sum: "tl.tensor", old_max: "tl.tensor", new_max: "tl.tensor"
) -> "tl.tensor":
    """Return `gap_sum` relative to a higher maximum. All terms have one sign, so there is no cancellation."""
    return gap_sum + weight_sum * (get_safe_max(new_max) - get_safe_max(old_max))


@triton.jit
def _split_into_groups(x: "tl.tensor", constants: "CrossEntropyConstants") -> "tl.tensor":
    """Reshape to [block_m, groups, group_size], so that each group is in one thread's registers.

    A group is adjacent columns in row-major logits, and strided columns in column-major logits.
    """
    if constants.is_column_major:
        groups = x.reshape(constants.block_m, constants.group_size, x.shape[1] // constants.group_size).permute(0, 2, 1)
    else:
        groups = x.reshape(constants.block_m, x.shape[1] // constants.group_size, constants.group_size)
    return groups


@triton.jit
def _merge_columns(partials: "LogitStatistics") -> "LogitStatistics":
    """Reduce [block_m, any] statistics to [block_m, 1]."""
    row_max = tl.max(partials.row_max, 1)[:, None]
    row_sums = rescale_sum(partials.row_sum, partials.row_max, row_max)
    gap_sums = rebase_gap_sum(partials.gap_sum, partials.weight_sum, partials.row_max, row_max)
    return LogitStatistics(
        row_max, tl.sum(row_sums, 1)[:, None], tl.sum(gap_sums, 1)[:, None], tl.sum(partials.weight_sum, 1)[:, None]
    )


@triton.jit
def compute_statistics(
    operands: "SoftmaxOperands",
    options: "CrossEntropyOptions",
    tile: "RowTile",
    n_tile_range: "tuple",
    constants: "CrossEntropyConstants",
    IS_EDGE: tl.constexpr,
) -> "LogitStatistics":
    """Reduce the column tiles in `range(*n_tile_range)`.

    Each thread keeps running statistics of its own, so the loop has no cross-thread reduction.
    """
    start, stop, step = n_tile_range
    BLOCK_N: tl.constexpr = 16 if IS_EDGE else constants.block_n
    group_max = tl.full((constants.block_m, BLOCK_N // constants.group_size), float("-inf"), tl.float32)
    group_sum = tl.zeros_like(group_max)
    gap_sum = tl.zeros_like(group_max)
    weight_sum = tl.zeros_like(group_max)
    for n_tile in tl.range(start, stop, step, num_stages=1 if IS_EDGE else constants.num_stages):
        window = addressing.get_window(operands, tile, n_tile * BLOCK_N, BLOCK_N, IS_EDGE)
        mask = window.store_mask  # which counts each logit once, in the interior or in the edge tile
        addresses = addressing.get_addresses(operands, operands.input, tile, window.cols)
        x = tl.load(addresses, mask, float("-inf")).to(tl.float32)
        if options.softcap is not None:
            x = tl.where(mask, apply_softcap(x, options)[0], float("-inf"))
        groups = _split_into_groups(x, constants)
        new_max = tl.maximum(group_max, tl.max(groups, 2))
        gaps = get_safe_max(new_max)[:, :, None] - groups
        group_sum = rescale_sum(group_sum, group_max, new_max) + tl.sum(exp(-gaps), 2)
        if options.label_smoothing is not None:
            weights = load_class_weights(options, window.cols - addressing.get_first_col(operands, tile), mask)
            weights = _split_into_groups(tl.where(mask, weights, 0.0), constants)
            gap_sum = rebase_gap_sum(gap_sum, weight_sum, group_max, new_max)
            gap_sum += tl.sum(tl.where(_split_into_groups(mask, constants), weights * gaps, 0.0), 2)
            weight_sum += tl.sum(weights, 2)
        group_max = new_max
    return _merge_columns(LogitStatistics(group_max, group_sum, gap_sum, weight_sum))


@triton.jit
def partial_statistics_kernel(
    operands: "SoftmaxOperands",
    options: "CrossEntropyOptions",
    partials: "Matrix",
    batch_sizes: "tuple",
    grid: "CrossEntropyGrid",
    constants: "CrossEntropyConstants",
    USE_PDL: tl.constexpr,
) -> None:
    """For few long rows: one program reads every `num_splits`-th tile of `block_m` rows, and writes their statistics.

    `partials` is [4 * batch, rows, num_splits]: one matrix per field of `LogitStatistics`.
    """
    tiles.wait_for_dependencies(USE_PDL)
    num_splits = partials.cols
    split = tl.program_id(0) % num_splits
    tile = addressing.get_row_tile(tl.program_id(0) // num_splits, batch_sizes, grid.num_m_tiles, constants.block_m)
    statistics = compute_statistics(operands, options, tile, (split, grid.num_n_tiles, num_splits), constants, False)
    for field in tl.static_range(4):
        tiles.store(partials, (4 * tile.batch_index + field, ()), tile.rows, split + tl.arange(0, 1), statistics[field])


@triton.jit
def merge_partial_statistics(
    partials: "Matrix", tile: "RowTile", constants: "CrossEntropyConstants"
) -> "LogitStatistics":
    """Load and merge what `partial_statistics_kernel` wrote."""
    splits = tl.arange(0, constants.max_splits)
    fields = ()
    for field in tl.static_range(4):
        fields += (tiles.load(partials, (4 * tile.batch_index + field, ()), tile.rows, splits),)
    split_max, split_sum, gap_sum, weight_sum = fields
    split_max = tl.where(splits[None, :] < partials.cols, split_max, float("-inf"))
    return _merge_columns(LogitStatistics(split_max, split_sum, gap_sum, weight_sum))

"""The cross-entropy kernel.

For a row x with label t, p = softmax(x), class weights w, a = (1 - label_smoothing) * w[t] (`label_coefficient`) and
s = label_smoothing / class_count (`smoothing_coefficient`):

    loss = -a * log p[t]  -  s * sum(w * log p)
    dx   = (a + s * sum(w)) * p  -  a * one_hot(t)  -  s * w
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tileweld.kernels.common import tiles
from tileweld.kernels.common.activations import exp
from tileweld.kernels.common.tiles import Matrix
from tileweld.kernels.cross_entropy.options import (
    CrossEntropyOptions,
    apply_softcap,
    load_class_weights,
    load_max_class_weight,
)
from tileweld.kernels.cross_entropy.statistics import (
    CrossEntropyConstants,
    CrossEntropyGrid,
    compute_statistics,
    merge_partial_statistics,
    rebase_gap_sum,
)
from tileweld.kernels.softmax import addressing
from tileweld.kernels.softmax.addressing import RowTile, SoftmaxOperands
from tileweld.kernels.softmax.slices import merge_statistics


class ClassRange(NamedTuple):
    """Locates a slice of the classes."""

    first_class: int
    class_count: int  # of all slices


class LossArguments(NamedTuple):
    """The kernel's inputs and outputs other than the logits and their gradient."""

    target: Matrix  # one column
    grad_losses: Matrix | None  # one column
    losses: Any  # [rows]
    denominator_terms: Any  # [rows, 2]: the label's class weight, and 1 if the label is not ignored
    statistics: Any  # [rows, 2]: (row_max, row_sum); an output with `computes_statistics`, and otherwise an input
    grad_scale: Any  # a scalar that multiplies `grad_losses`
    loss_scale: float | None  # without `grad_losses`: the gradient's largest possible magnitude
    class_range: ClassRange | tuple[()]  # empty unless the logits are a slice of the classes
    computes_statistics: bool
    pads_grad: bool  # fill the gradient's rows with zeros up to a multiple of 8 columns


class GradientTerms(NamedTuple):
    """dx = exp(x - row_max) * exp_factor - one_hot(label) * label_factor - w * weight_factor"""

    label: Any
    first_class: Any
    row_max: Any
    exp_factor: Any
    label_factor: Any
    weight_factor: Any


@triton.jit
def _load_column(matrix: "Matrix", tile: "RowTile") -> "tl.tensor":
    return tl.load(matrix.pointer + addressing.get_row_offsets(matrix, tile), tile.rows[:, None] < matrix.rows, 0)


@triton.jit
def store_pair(
    pairs: "tl.tensor | None", index: "tl.tensor", first: "tl.tensor", second: "tl.tensor", mask: "tl.tensor | None"
) -> None:
    if pairs is not None:
        tl.store(pairs + 2 * index, first, mask)
        tl.store(pairs + 2 * index + 1, second, mask)


@triton.jit
def _reduce_rows(
    operands: "SoftmaxOperands",
    options: "CrossEntropyOptions",
    partials: "Matrix | None",
    tile: "RowTile",
    num_n_tiles: "tl.tensor",
    constants: "CrossEntropyConstants",
) -> "tuple":
    """Return (row_max, row_sum, gap_sum) of whole rows."""
    if partials is None:
        interior = compute_statistics(operands, options, tile, (0, num_n_tiles, 1), constants, False)
    else:
        interior = merge_partial_statistics(partials, tile, constants)
    row_max, row_sum, gap_sum = interior.row_max, interior.row_sum, interior.gap_sum
    if operands.align_rows:
        edge = compute_statistics(operands, options, tile, (0, 1, 1), constants, True)
        row_max, row_sum = merge_statistics(interior.row_max, interior.row_sum, edge.row_max, edge.row_sum)
        gap_sum = rebase_gap_sum(interior.gap_sum, interior.weight_sum, interior.row_max, row_max)
        gap_sum += rebase_gap_sum(edge.gap_sum, edge.weight_sum, edge.row_max, row_max)
    return row_max, row_sum, gap_sum


@triton.jit
def _store_gradient(
    operands: "SoftmaxOperands",
    options: "CrossEntropyOptions",
    tile: "RowTile",
    start: "tl.tensor",
    terms: "GradientTerms",
    BLOCK_N: tl.constexpr,
    IS_EDGE: tl.constexpr = False,
    PADS_GRAD: tl.constexpr = False,
) -> None:
    """Load the BLOCK_N logits from column `start` of each row, and store their gradient."""
    window = addressing.get_window(operands, tile, start, BLOCK_N, IS_EDGE)
    cols, mask = window.cols, window.store_mask
    first_col = addressing.get_first_col(operands, tile)
    x = tl.load(addressing.get_addresses(operands, operands.input, tile, cols), mask, 0.0).to(tl.float32)
    x, derivative = apply_softcap(x, options)
    dx = exp(x - terms.row_max) * terms.exp_factor
    dx = tl.where(cols == terms.label - terms.first_class + first_col, dx - terms.label_factor, dx)
    if options.label_smoothing is not None:
        dx -= terms.weight_factor * load_class_weights(options, terms.first_class + cols - first_col, mask)
    dx *= derivative
    if PADS_GRAD:
        dx = tl.where(mask, dx, 0.0)
        mask |= (tile.rows[:, None] < operands.input.rows) & (cols >= operands.input.cols)
    addresses = addressing.get_addresses(operands, operands.out, tile, cols)
    tl.store(addresses, dx.to(operands.out.pointer.dtype.element_ty), mask)


@triton.jit
def cross_entropy_kernel(
    operands: "SoftmaxOperands",
    options: "CrossEntropyOptions",
    args: "LossArguments",
    partials: "Matrix | None",
    batch_sizes: "tuple",
    grid: "CrossEntropyGrid",
    constants: "CrossEntropyConstants",
    USE_PDL: tl.constexpr,
) -> None:
    """A work item is the losses of `block_m` rows, their gradient, both, or with saved statistics one tile's gradient.

    The loss pass reads the logits once. The gradient pass reads them again and writes the gradient, possibly in place.
    It goes through the row in reverse, starting with the tiles that are still in L2.
    """
    tiles.wait_for_dependencies(USE_PDL)
    logits, num_n_tiles = operands.input, grid.num_n_tiles
    first_class = args.class_range.first_class if len(args.class_range) > 0 else 0
    class_count = args.class_range.class_count if len(args.class_range) > 0 else logits.cols
    float_class_count = tl.cast(class_count, tl.float32)
    smoothing = 0.0 if options.label_smoothing is None else options.label_smoothing
    weight_sum = float_class_count if options.class_weights is None else tl.load(options.weight_statistics)
    for item in tl.range(tl.program_id(0), grid.num_work_items, tl.num_programs(0), num_stages=1):
        tile_index = item if args.computes_statistics else item // num_n_tiles
        tile = addressing.get_row_tile(tile_index, batch_sizes, grid.num_m_tiles, constants.block_m)
        row_mask = tile.rows[:, None] < logits.rows
        flat_rows = tile.batch_index * logits.rows + tile.rows[:, None]
        label = _load_column(args.target, tile)
        if args.computes_statistics:
            row_max, row_sum, gap_sum = _reduce_rows(operands, options, partials, tile, num_n_tiles, constants)

        is_valid = row_mask & (label != options.ignore_index)
        is_class = (label >= 0) & (label < class_count)
        if args.losses is not None:
            tl.device_assert(
                is_class | ~is_valid, "tileweld: target has a label that is neither a class nor ignore_index"
            )
        is_valid &= is_class
        label = tl.where(is_valid, label, 0).to(tile.rows.dtype)
        label_weight = tl.where(is_valid, load_class_weights(options, label, is_valid), 0.0)
        label_coefficient = (1.0 - smoothing) * label_weight
        smoothing_coefficient = smoothing / float_class_count

        if args.computes_statistics:
            label_address = logits.pointer + (addressing.get_row_offsets(logits, tile) + label * logits.col_stride)
            label_logit = apply_softcap(tl.load(label_address, is_valid, 0.0).to(tl.float32), options)[0]
            if args.losses is not None:
                loss = label_coefficient * (row_max - label_logit + tl.log(row_sum))
                if options.label_smoothing is not None:
                    loss += smoothing_coefficient * (gap_sum + weight_sum * tl.log(row_sum))
                loss_address = args.losses + flat_rows
                tl.store(loss_address, tl.where(is_valid, loss, 0.0).to(args.losses.dtype.element_ty), row_mask)
            store_pair(args.denominator_terms, flat_rows, label_weight, is_valid.to(tl.float32), row_mask)
            store_pair(args.statistics, flat_rows, row_max, row_sum, row_mask)
        else:
            row_max = tl.load(args.statistics + 2 * flat_rows, row_mask, 0.0)
            row_sum = tl.load(args.statistics + 2 * flat_rows + 1, row_mask, 1.0)

        if operands.out is not None:
            if args.grad_losses is None:
                scale = args.loss_scale / load_max_class_weight(options)
            else:
                scale = _load_column(args.grad_losses, tile).to(tl.float32)
                scale *= 1.0 if args.grad_scale is None else tl.load(args.grad_scale)
            scale = tl.where(is_valid, scale, 0.0)
            p_coefficient = label_coefficient
            if options.label_smoothing is not None:
                p_coefficient += smoothing_coefficient * weight_sum
            exp_factor = tl.div_rn(scale * p_coefficient, row_sum)
            label_factor, weight_factor = scale * label_coefficient, scale * smoothing_coefficient
            terms = GradientTerms(label, first_class, row_max, exp_factor, label_factor, weight_factor)
            if args.computes_statistics:
                tl.debug_barrier()  # in place, no warp may overwrite logits that another has yet to read
                for step in tl.range(num_n_tiles, num_stages=constants.num_stages):
                    start = (num_n_tiles - 1 - step) * constants.block_n
                    _store_gradient(operands, options, tile, start, terms, constants.block_n)
            else:
                start = item % num_n_tiles * constants.block_n
                _store_gradient(operands, options, tile, start, terms, constants.block_n)
            if operands.align_rows:
                if item % (1 if args.computes_statistics else num_n_tiles) == 0:
                    _store_gradient(operands, options, tile, 0, terms, 16, True, args.pads_grad)

"""The small reductions around the cross-entropy kernel: of the class weights before it, and of the losses after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tileweld.kernels.common import tiles
from tileweld.kernels.common.tiles import Vector, make_vector
from tileweld.kernels.cross_entropy.kernel import store_pair
from tileweld.kernels.cross_entropy.options import (
    LOSS_SCALE,
    CrossEntropyOptions,
    load_class_weights,
    load_max_class_weight,
)
from tileweld.planning.arguments import DynamicInt
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import Plan
from tileweld.sizes import cdiv

_MAX_SINGLE_PROGRAM_ROWS = 2**14  # above this, one program takes longer than an extra launch
_ROWS_PER_BLOCK = 2048


@triton.jit
def class_weight_statistics_kernel(
    options: "CrossEntropyOptions", mean_target: "Vector | None", BLOCK_SIZE: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """One program reads the class weights, and writes their sum and their largest finite magnitude.

    The magnitude is 0 only if the weights of the labels in `mean_target` sum to 0. Gradients that are divided by it
    are then NaN, like the mean loss.
    """
    tiles.wait_for_dependencies(USE_PDL)
    weight_sum = tl.zeros((BLOCK_SIZE,), tl.float32)
    max_weight = tl.full((BLOCK_SIZE,), 1e-20, tl.float32)
    for start in range(0, options.class_weights.size, BLOCK_SIZE):
        weights = tiles.load_vector(options.class_weights, start + tl.arange(0, BLOCK_SIZE))
        weight_sum += weights
        max_weight = tl.maximum(max_weight, tl.where(tl.abs(weights) < float("inf"), tl.abs(weights), 0.0))
    if mean_target is not None:
        denominator = tl.zeros((BLOCK_SIZE,), tl.float32)
        for start in range(0, mean_target.size, BLOCK_SIZE):
            rows = start + tl.arange(0, BLOCK_SIZE)
            labels = tl.load(mean_target.pointer + rows * mean_target.stride, rows < mean_target.size, -1)
            is_valid = (labels != options.ignore_index) & (labels >= 0) & (labels < options.class_weights.size)
            denominator += load_class_weights(options, labels, is_valid)
        max_weight = tl.where(tl.sum(denominator) == 0.0, 0.0, max_weight)
    tl.store(options.weight_statistics, tl.sum(weight_sum))
    tl.store(options.weight_statistics + 1, tl.max(max_weight))


def plan_class_weight_statistics(
    plan: Plan, options: CrossEntropyOptions, mean_target: Tensor | None
) -> CrossEntropyOptions:
    """Return `options` with its `weight_statistics`.

    `mean_target` is the labels of a mean loss whose gradient is computed without `grad_losses`, and otherwise None.
    """
    if options.class_weights is None:
        return options
    options = options._replace(weight_statistics=allocate_temporary((2,), torch.float32))
    labels = None if mean_target is None else make_vector(mean_target)._replace(size=DynamicInt(mean_target.numel()))
    arguments = options.to_kernel_argument(), labels
    plan.add_launch(class_weight_statistics_kernel, 1, *arguments, BLOCK_SIZE=4096, num_warps=8)
    return options


@triton.jit
def _sum_rows(
    losses: "tl.tensor",
    denominator_terms: "tl.tensor | None",
    first_row: "int",
    end_row: "int",
    BLOCK_SIZE: tl.constexpr,
) -> "tuple":
    """Return the sums over a range of rows of `losses`, and of both columns of `denominator_terms`."""
    loss_acc = tl.zeros((BLOCK_SIZE,), tl.float32)
    pair_acc = tl.zeros((2 * BLOCK_SIZE,), tl.float32)
    for start in range(first_row, end_row, BLOCK_SIZE):
        rows, pair_offsets = start + tl.arange(0, BLOCK_SIZE), 2 * start + tl.arange(0, 2 * BLOCK_SIZE)
        loss_acc += tl.load(losses + rows, rows < end_row, 0.0)
        if denominator_terms is not None:
            pair_acc += tl.load(denominator_terms + pair_offsets, pair_offsets < 2 * end_row, 0.0)
    weight_sum, label_count = tl.split(tl.sum(pair_acc.reshape(BLOCK_SIZE, 2), 0))
    return tl.sum(loss_acc), weight_sum, label_count


@triton.jit
def sum_loss_blocks_kernel(
    losses: "tl.tensor",
    denominator_terms: "tl.tensor | None",
    row_count: "tl.tensor",
    block_losses: "tl.tensor",
    block_denominator_terms: "tl.tensor | None",
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program reads BLOCK_SIZE rows of `losses` and `denominator_terms`, and writes one row of their sums."""
    tiles.wait_for_dependencies(USE_PDL)
    block = tl.program_id(0).to(row_count.dtype)
    first_row = block * BLOCK_SIZE
    end_row = tl.minimum(first_row + BLOCK_SIZE, row_count)
    loss, weight_sum, label_count = _sum_rows(losses, denominator_terms, first_row, end_row, BLOCK_SIZE)
    tl.store(block_losses + block, loss)
    store_pair(block_denominator_terms, block, weight_sum, label_count, None)


@triton.jit
def reduce_loss_kernel(
    losses: "tl.tensor",
    denominator_terms: "tl.tensor | None",
    row_count: "int",
    out: "tl.tensor",
    grad_scale: "tl.tensor | None",
    loss_scale: "float | None",
    options: "CrossEntropyOptions",
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program reads all `losses` and writes their sum or, with `denominator_terms`, their weighted mean.

    `grad_scale` receives the reduction's derivative, times the factor that undoes `loss_scale`.
    """
    tiles.wait_for_dependencies(USE_PDL)
    loss, weight_sum, label_count = _sum_rows(losses, denominator_terms, 0, row_count, BLOCK_SIZE)
    derivative = 1.0
    if denominator_terms is not None:
        loss = tl.div_rn(loss, weight_sum)
        # If every label is ignored, the loss is NaN and its gradient is 0.
        derivative = tl.where(label_count > 0, tl.div_rn(1.0, weight_sum), 0.0)
    tl.store(out, loss.to(out.dtype.element_ty))
    if grad_scale is not None:
        if loss_scale is not None:
            derivative = derivative * load_max_class_weight(options) / loss_scale
        tl.store(grad_scale, derivative)


def plan_loss_reduction(
    plan: Plan,
    options: CrossEntropyOptions,
    losses: Tensor,
    denominator_terms: Tensor | None,
    out: Tensor,
    grad_scale: Tensor | None,
    uses_loss_scale: bool,
) -> None:
    """Add the sum of `losses` or, with `denominator_terms`, their mean.

    `uses_loss_scale` is true if the gradients that `grad_scale` will multiply are computed without `grad_losses`.
    """
    if losses.numel() > _MAX_SINGLE_PROGRAM_ROWS:
        num_blocks = cdiv(losses.numel(), _ROWS_PER_BLOCK)
        inputs = losses, denominator_terms, DynamicInt(losses.numel())
        losses = allocate_temporary((num_blocks,), torch.float32)
        if denominator_terms is not None:
            denominator_terms = allocate_temporary((num_blocks, 2), torch.float32)
        arguments = *inputs, losses, denominator_terms
        plan.add_launch(sum_loss_blocks_kernel, num_blocks, *arguments, BLOCK_SIZE=_ROWS_PER_BLOCK, num_warps=8)
    row_count = losses.numel()
    block_size, num_warps = (128, 1) if row_count <= 128 else (2048, 8) if row_count <= 2048 else (8192, 16)
    plan.add_launch(
        reduce_loss_kernel,
        1,
        losses,
        denominator_terms,
        DynamicInt(row_count),
        out,
        grad_scale,
        LOSS_SCALE if uses_loss_scale else None,
        options.to_kernel_argument(),
        BLOCK_SIZE=block_size,
        num_warps=num_warps,
    )

"""The backward kernels of LayerNorm and RMSNorm.

With x_hat = (x - mean) * rstd and dx_hat = dy * weight:

    dx      = (dx_hat - x_hat * mean(dx_hat * x_hat) - mean(dx_hat)) * rstd    (RMSNorm has no mean(dx_hat))
    dweight = sum over rows of dy * x_hat
    dbias   = sum over rows of dy
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tileweld.kernels.common import tiles
from tileweld.kernels.common.tiles import Matrix
from tileweld.kernels.norm.rows import RowNorm, load_affine


class NormBackwardGrid(NamedTuple):
    num_m_tiles: int
    num_n_tiles: int
    num_groups: int  # programs per column of tiles; each writes one row of partial sums


@triton.jit
def load_x_hat(input: "Matrix", norm: "RowNorm", rows: "tl.tensor", cols: "tl.tensor") -> "tuple":
    return compute_x_hat(tiles.load(input, (), rows, cols), input, norm, rows)


@triton.jit
def compute_x_hat(x: "tl.tensor", input: "Matrix", norm: "RowNorm", rows: "tl.tensor") -> "tuple":
    """Return (x_hat, rstd), from the statistics that forward saved."""
    row_mask = rows[:, None] < input.rows
    if norm.subtract_mean:
        x -= tl.load(norm.mean + rows[:, None], row_mask, 0.0)
    rstd = tl.load(norm.rstd + rows[:, None], row_mask, 0.0)
    return x * rstd, rstd


@triton.jit
def compute_row_sums(dx_hat: "tl.tensor", x_hat: "tl.tensor") -> "tuple":
    """Return sum(dx_hat * x_hat) and sum(dx_hat), joined into one reduction so that the warps synchronize once."""
    return tl.split(tl.sum(tl.join(dx_hat * x_hat, dx_hat), 1))


@triton.jit
def compute_input_grad(
    dx_hat: "tl.tensor",
    x_hat: "tl.tensor",
    rstd: "tl.tensor",
    dot_product: "tl.tensor",
    dx_hat_sum: "tl.tensor",
    input: "Matrix",
    norm: "RowNorm",
) -> "tl.tensor":
    """Return dx. `dot_product` and `dx_hat_sum` are the results of `compute_row_sums` over whole rows."""
    inverse_width = 1.0 / tl.cast(input.cols, tl.float32)
    dx_hat -= x_hat * (dot_product * inverse_width)[:, None]
    if norm.subtract_mean:
        dx_hat -= (dx_hat_sum * inverse_width)[:, None]
    return dx_hat * rstd


@triton.jit
def norm_row_sums_kernel(
    grad_output: "Matrix",
    input: "Matrix",
    norm: "RowNorm",
    row_sums: "tl.tensor",
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For rows wider than a tile: one program reads a row of `grad_output` and of `input`, and writes its two sums."""
    tiles.wait_for_dependencies(USE_PDL)
    rows = tl.program_id(0).to(input.rows.dtype) + tl.arange(0, 1)
    dot_product = tl.zeros((1,), tl.float32)
    dx_hat_sum = tl.zeros((1,), tl.float32)
    for start in range(0, input.cols, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)
        dx_hat = tiles.load(grad_output, (), rows, cols) * load_affine(norm, cols)[0]
        tile_dot_product, tile_sum = compute_row_sums(dx_hat, load_x_hat(input, norm, rows, cols)[0])
        dot_product += tile_dot_product
        dx_hat_sum += tile_sum
    tl.store(row_sums + 2 * rows, dot_product)
    tl.store(row_sums + 2 * rows + 1, dx_hat_sum)


@triton.jit
def _reduce_parameter_grads(
    grad_output: "Matrix",
    input: "Matrix",
    norm: "RowNorm",
    grad_weight: "Matrix | None",
    grad_bias: "Matrix | None",
    cols: "tl.tensor",
    BLOCK_M: tl.constexpr,
) -> None:
    """Write columns `cols` of dweight and dbias, summed over all rows."""
    weight_acc = tl.zeros((BLOCK_M, cols.shape[0]), tl.float32)
    bias_acc = tl.zeros_like(weight_acc)
    for start in range(0, input.rows, BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        dy = tiles.load(grad_output, (), rows, cols)
        weight_acc += dy * load_x_hat(input, norm, rows, cols)[0]
        bias_acc += dy
    tiles.store_column_sums(grad_weight, 0, cols, weight_acc)
    tiles.store_column_sums(grad_bias, 0, cols, bias_acc)


@triton.jit
def norm_backward_kernel(
    grad_output: "Matrix",
    input: "Matrix",
    norm: "RowNorm",
    row_sums: "tl.tensor | None",
    grad_residual: "Matrix | None",
    grad_input: "Matrix | None",
    normalized: "Matrix | None",
    weight_partials: "Matrix | None",
    bias_partials: "Matrix | None",
    grid: "NormBackwardGrid",
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    SINGLE_PASS: tl.constexpr,
    STRIP_BLOCK_M: tl.constexpr,
    STRIP_BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program computes dx for every `num_groups`-th tile in one column of tiles, and moves each byte once.

    It accumulates dweight and dbias in registers and writes one row of partial sums for each. With few rows
    (STRIP_BLOCK_M > 0), extra programs instead read the inputs again and each reduce a strip of STRIP_BLOCK_N columns
    over all rows, which saves the launch that sums the partials.
    """
    tiles.wait_for_dependencies(USE_PDL)
    if STRIP_BLOCK_M > 0:
        strip_index = tl.program_id(0) - grid.num_groups * grid.num_n_tiles
        if strip_index >= 0:
            strip_cols = strip_index * STRIP_BLOCK_N + tl.arange(0, STRIP_BLOCK_N)
            _reduce_parameter_grads(grad_output, input, norm, weight_partials, bias_partials, strip_cols, STRIP_BLOCK_M)
            return
    group = tl.program_id(0) // grid.num_n_tiles
    cols = tl.arange(0, BLOCK_N)
    if not SINGLE_PASS:
        cols += tl.program_id(0) % grid.num_n_tiles * BLOCK_N
    weight, bias = load_affine(norm, cols)
    weight_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    bias_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for m_tile in tl.range(group, grid.num_m_tiles, grid.num_groups, num_stages=NUM_STAGES):
        rows = (grid.num_m_tiles - 1 - m_tile) * BLOCK_M + tl.arange(0, BLOCK_M)  # the last rows may still be in L2
        dy = tiles.load(grad_output, (), rows, cols)
        x_hat, rstd = load_x_hat(input, norm, rows, cols)
        weight_acc += dy * x_hat
        bias_acc += dy
        tiles.store(normalized, (), rows, cols, x_hat * weight + bias)
        dx_hat = dy * weight
        if row_sums is None:
            dot_product, dx_hat_sum = compute_row_sums(dx_hat, x_hat)
        else:
            dot_product = tl.load(row_sums + 2 * rows, rows < input.rows, 0.0)
            dx_hat_sum = tl.load(row_sums + 2 * rows + 1, rows < input.rows, 0.0)
        dx = compute_input_grad(dx_hat, x_hat, rstd, dot_product, dx_hat_sum, input, norm)
        if grad_residual is not None:
            dx += tiles.load(grad_residual, (), rows, cols)
        tiles.store(grad_input, (), rows, cols, dx)
    if STRIP_BLOCK_M == 0:
        tiles.store_column_sums(weight_partials, group, cols, weight_acc)
        tiles.store_column_sums(bias_partials, group, cols, bias_acc)

"""Back-to-back GEMM kernels for any GPU: a program holds whole rows and streams the weights from L2."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileweld.kernels.common import tiles
from tileweld.kernels.common.activations import Activation
from tileweld.kernels.common.tiles import Matrix, Vector
from tileweld.kernels.epilogue.ops import apply_activation_backward, apply_linear
from tileweld.kernels.norm import backward as norm_math
from tileweld.kernels.norm import rows as row_math
from tileweld.kernels.norm.rows import RowNorm


class BackToBackConstants(NamedTuple):
    block_m: int
    block_hidden: int  # hidden columns per mainloop iteration
    block_k: int  # covers an input row
    block_n: int  # covers an output row of the second layer; 0 without one
    has_norm: bool


@triton.jit
def back_to_back_forward_kernel(
    input: "Matrix",
    norm: "RowNorm | None",
    weight1: "Matrix",
    bias1: "Vector | None",
    weight2: "Matrix | None",
    bias2: "Vector | None",
    residual: "Matrix | None",
    out: "Matrix",
    preactivation: "Matrix | None",
    activation: "Activation",
    constants: "BackToBackConstants",
    USE_PDL: tl.constexpr,
) -> None:
    """One program computes `block_m` rows of `out`: the norm, the first layer and, with `weight2`, the second.

    It reads those rows of `input` and `residual` once, and all the weights. With `weight2` the hidden activations
    never reach global memory, and `preactivation` is not written.
    """
    tiles.wait_for_dependencies(USE_PDL)
    rows = tl.program_id(0).to(input.rows.dtype) * constants.block_m + tl.arange(0, constants.block_m)
    k_indices = tl.arange(0, constants.block_k)
    a = tiles.load_operand(input, (), rows, k_indices)
    if constants.has_norm:
        a = row_math.normalize_rows(a.to(tl.float32), input, norm, rows, k_indices)
        a = tl.where(k_indices[None, :] < input.cols, a, 0.0)
    a = a.to(weight1.pointer.dtype.element_ty)
    if weight2 is not None:
        n_indices = tl.arange(0, constants.block_n)
        acc = tl.zeros((constants.block_m, constants.block_n), tl.float32)
    for hidden_start in range(0, weight1.cols, constants.block_hidden):
        hidden_indices = hidden_start + tl.arange(0, constants.block_hidden)
        hidden_acc = tl.dot(a, tiles.load_operand(weight1, (), k_indices, hidden_indices))
        bias = None if bias1 is None else tiles.load_vector(bias1, hidden_indices)[None, :]
        if weight2 is None:
            residual_tile = None if residual is None else tiles.load(residual, (), rows, hidden_indices)
            hidden_tile, preactivation_tile = apply_linear(hidden_acc, bias, residual_tile, activation)
            tiles.store(out, (), rows, hidden_indices, hidden_tile)
            tiles.store(preactivation, (), rows, hidden_indices, preactivation_tile)
        else:
            hidden_tile, _ = apply_linear(hidden_acc, bias, None, activation)
            acc = tl.dot(hidden_tile.to(a.dtype), tiles.load_operand(weight2, (), hidden_indices, n_indices), acc)
    if weight2 is not None:
        if bias2 is not None:
            acc += tiles.load_vector(bias2, n_indices)[None, :]
        if residual is not None:
            acc += tiles.load(residual, (), rows, n_indices)
        tiles.store(out, (), rows, n_indices, acc)


@triton.jit
def back_to_back_backward_kernel(
    input: "Matrix",
    norm: "RowNorm | None",
    weight1: "Matrix",
    bias1: "Vector | None",
    weight2: "Matrix | None",
    grad_output: "Matrix",
    residual_grad: "Matrix | None",
    input_grad: "Matrix | None",
    normalized: "Matrix | None",
    preactivation_grad: "Matrix | None",
    hidden: "Matrix | None",
    norm_weight_sums: "Matrix | None",
    norm_bias_sums: "Matrix | None",
    activation: "Activation",
    constants: "BackToBackConstants",
    USE_PDL: tl.constexpr,
) -> None:
    """One program computes `block_m` rows of `input_grad`, and one row of partial sums for each norm parameter.

    It reads those rows of `input` (twice with a norm) and of the gradients, and all the weights. It also recomputes
    and writes the operands of the weight gradient GEMMs: `normalized` and, with `weight2`, `hidden` and
    `preactivation_grad`.
    """
    tiles.wait_for_dependencies(USE_PDL)
    tile_index = tl.program_id(0).to(input.rows.dtype)
    rows = tile_index * constants.block_m + tl.arange(0, constants.block_m)
    k_indices = tl.arange(0, constants.block_k)
    if constants.has_norm:
        norm_weight, norm_bias = row_math.load_affine(norm, k_indices)
        a = norm_math.load_x_hat(input, norm, rows, k_indices)[0] * norm_weight + norm_bias
        a = tl.where(k_indices[None, :] < input.cols, a, 0.0)
        tiles.store(normalized, (), rows, k_indices, a)
    else:
        a = tiles.load_operand(input, (), rows, k_indices)
    a = a.to(weight1.pointer.dtype.element_ty)
    if weight2 is not None:
        n_indices = tl.arange(0, constants.block_n)
        grad_output_tile = tiles.load_operand(grad_output, (), rows, n_indices).to(a.dtype)
    acc = tl.zeros((constants.block_m, constants.block_k), tl.float32)
    for hidden_start in range(0, weight1.cols, constants.block_hidden):
        hidden_indices = hidden_start + tl.arange(0, constants.block_hidden)
        weight1_tile = tiles.load_operand(weight1, (), k_indices, hidden_indices)
        if weight2 is None:
            grad_tile = tiles.load_operand(grad_output, (), rows, hidden_indices)
        else:
            bias = None if bias1 is None else tiles.load_vector(bias1, hidden_indices)[None, :]
            hidden_grad = tl.dot(grad_output_tile, tiles.load_operand(weight2, (), hidden_indices, n_indices).T)
            grad_tile, hidden_tile, _ = apply_activation_backward(
                hidden_grad, bias, tl.dot(a, weight1_tile), activation
            )
            tiles.store(preactivation_grad, (), rows, hidden_indices, grad_tile)
            tiles.store(hidden, (), rows, hidden_indices, hidden_tile)
        acc = tl.dot(grad_tile.to(a.dtype), weight1_tile.T, acc)
    if constants.has_norm:
        x_hat, rstd = norm_math.load_x_hat(input, norm, rows, k_indices)
        tiles.store_column_sums(norm_weight_sums, tile_index, k_indices, acc * x_hat)
        tiles.store_column_sums(norm_bias_sums, tile_index, k_indices, acc)
        x_hat_grad = tl.where(k_indices[None, :] < input.cols, acc * norm_weight, 0.0)
        grad_dot_x_hat, grad_sum = norm_math.compute_row_sums(x_hat_grad, x_hat)
        acc = norm_math.compute_input_grad(x_hat_grad, x_hat, rstd, grad_dot_x_hat, grad_sum, input, norm)
    if residual_grad is not None:
        acc += tiles.load(residual_grad, (), rows, k_indices)
    tiles.store(input_grad, (), rows, k_indices, acc)

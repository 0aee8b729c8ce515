"""What a consumer warpgroup of the sm90 back-to-back GEMM computes for its 64 rows of a tile.

In the accumulator layout a row belongs to four threads, so the norm needs no shared memory, and the result of the
first GEMM is the second's A operand without leaving registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tileweld.compat.gluon import tma_store
from tileweld.kernels.common import pipeline, tiles
from tileweld.kernels.common.activations import Activation
from tileweld.kernels.common.tiles import Vector
from tileweld.kernels.epilogue.ops import apply_activation_backward, apply_linear
from tileweld.kernels.norm import backward as norm_math
from tileweld.kernels.norm import rows as row_math


class Sm90BackToBackConstants(NamedTuple):
    block_k: int  # covers an input row
    block_n: int  # covers an output row of the second layer; 0 without one
    num_weight_stages: int
    num_input_stages: int
    has_norm: bool
    weight1_transposed: bool
    weight2_transposed: bool


class ConsumerArguments(NamedTuple):
    """The consumers' kernel arguments. The outputs `out` to `hidden` are TMA descriptors."""

    input: Any  # a Matrix, for its sizes
    norm: Any
    bias1: Any
    bias2: Any = None
    residual: Any = None  # a Matrix, if it does not fit in shared memory
    out: Any = None  # in backward, the input's gradient
    preactivation: Any = None
    normalized: Any = None
    preactivation_grad: Any = None
    hidden: Any = None
    norm_weight_sums: Any = None  # Matrices with one row of partial sums per consumer
    norm_bias_sums: Any = None
    adds_residual_or_grad: bool = False  # whether `BackToBackTile.residual_or_grad_buffer` is added to `out`


class WeightPipeline(NamedTuple):
    """A stage holds the operands for 64 hidden columns."""

    weight1_buffers: Any
    operand2_buffers: Any  # `weight2`; in backward without it, `grad_output` for each consumer
    full_barriers: Any
    empty_barriers: Any


class BackToBackTile(NamedTuple):
    """One consumer's half of a tile."""

    input_buffer: Any
    residual_or_grad_buffer: Any  # the same as `input_buffer` if `LoadDescriptors.residual_or_grad` is None
    staging_buffers: Any
    first_row: Any
    hidden_size: Any


class ConsumerState(NamedTuple):
    """What a consumer carries from one tile to the next."""

    stage: Any  # of the weight pipeline
    phase: Any
    staging_index: Any
    norm_weight_sums: Any  # [4 warps, block_k]
    norm_bias_sums: Any


@gluon.jit
def _make_indices(WIDTH: gl.constexpr) -> "tuple":
    """Return the row and column indices of a [64, WIDTH] accumulator, in its layout."""
    layout: gl.constexpr = pipeline.make_accumulator(WIDTH).type.layout
    return gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, WIDTH, gl.SliceLayout(0, layout))


@gluon.jit
def _load_from_smem(buffer: "Any") -> "gl.tensor":
    layout: gl.constexpr = pipeline.make_accumulator(buffer.shape[3]).type.layout
    return pipeline.as_matrix(buffer, False).load(layout).to(gl.float32)


@gluon.jit
def _to_a_operand(values: "gl.tensor", DTYPE: gl.constexpr, WIDTH: gl.constexpr) -> "gl.tensor":
    """Convert `values` to the A operand of an MMA with WIDTH output columns. No data moves between threads."""
    layout: gl.constexpr = gl.DotOperandLayout(0, pipeline.make_accumulator(WIDTH).type.layout, 2)
    return gl.convert_layout(values.to(DTYPE), layout, assert_trivial=True)


@gluon.jit
def _add_warp_sums(sums: "gl.tensor", values: "gl.tensor") -> "gl.tensor":
    """Add the column sums of each warp's 16 rows to `sums`, which is spread over the threads to save registers."""
    return sums + gl.convert_layout(gl.sum(values.reshape(4, 16, values.shape[1]), 1), sums.type.layout)


@gluon.jit
def _store_output(
    descriptor: "Any",
    tile: "BackToBackTile",
    staging_index: "gl.tensor",
    values: "gl.tensor",
    first_col: "gl.tensor",
    residual: "Any" = None,
) -> "gl.tensor":
    """Store `values` through the two staging buffers, unless `descriptor` is None. Return the next `staging_index`."""
    if descriptor is not None:
        subtiles = pipeline.split_subtiles(values, 64)
        layout: gl.constexpr = pipeline.make_accumulator(64).type.layout
        for index in gl.static_range(len(subtiles)):
            subtile = gl.convert_layout(subtiles[index], layout, assert_trivial=True)
            if residual is not None:  # loaded per subtile, because whole rows would not fit in registers
                rows, cols = _make_indices(64)
                subtile += tiles.load(residual, (), tile.first_row + rows, first_col + 64 * index + cols)
            pipeline.store_to_staging_buffer(tile.staging_buffers.index(staging_index), subtile, 2)
            tma_store(
                descriptor, (0, 0, tile.first_row, first_col + 64 * index), tile.staging_buffers.index(staging_index)
            )
            staging_index ^= 1
    return staging_index


@gluon.jit
def _load_bias(bias: "Vector", hidden_start: "gl.tensor") -> "gl.tensor":
    return tiles.load_vector(bias, hidden_start + _make_indices(64)[1])[None, :]


@gluon.jit
def compute_forward_tile(
    args: "ConsumerArguments",
    tile: "BackToBackTile",
    weights: "WeightPipeline",
    state: "ConsumerState",
    activation: "Activation",
    CONSUMER_INDEX: gl.constexpr,
    constants: "Sm90BackToBackConstants",
) -> "ConsumerState":
    """Compute what `back_to_back_forward_kernel` does, for the rows of `tile`."""
    stage, phase, staging_index = state.stage, state.phase, state.staging_index
    rows, k_indices = _make_indices(constants.block_k)
    x = _load_from_smem(tile.input_buffer)
    if constants.has_norm:
        x = row_math.normalize_rows(x, args.input, args.norm, tile.first_row + rows, k_indices)
        x = gl.where(k_indices[None, :] < args.input.cols, x, 0.0)
    if constants.block_k + 2 * constants.block_n <= 512:
        a = _to_a_operand(x, tile.input_buffer.dtype, 64)
    else:  # the accumulator needs the registers, so A stays in shared memory
        gl.static_assert(
            not args.adds_residual_or_grad, "the norm overwrites the input buffer, so it cannot be the residual"
        )
        a = pipeline.as_matrix(tile.input_buffer, False)
        if constants.has_norm:
            a.store(x.to(a.dtype))
            fence_async_shared()
    if constants.block_n > 0:
        acc = pipeline.make_accumulator(constants.block_n)
    for hidden_start in range(0, tile.hidden_size, 64):
        bias = None if args.bias1 is None else _load_bias(args.bias1, hidden_start)
        mbarrier.wait(weights.full_barriers.index(stage), phase)
        weight1 = pipeline.as_matrix(weights.weight1_buffers.index(stage), constants.weight1_transposed)
        hidden_acc = warpgroup_mma(a, weight1, pipeline.make_accumulator(64), use_acc=False)
        hidden, preactivation = apply_linear(hidden_acc, bias, None, activation)
        if constants.block_n > 0:
            weight2 = pipeline.as_matrix(weights.operand2_buffers.index(stage), constants.weight2_transposed)
            acc = warpgroup_mma(_to_a_operand(hidden, a.dtype, constants.block_n), weight2, acc)
        mbarrier.arrive(weights.empty_barriers.index(stage))
        stage, phase = pipeline.advance_stage(stage, phase, constants.num_weight_stages)
        if constants.block_n == 0:
            staging_index = _store_output(args.preactivation, tile, staging_index, preactivation, hidden_start)
            staging_index = _store_output(args.out, tile, staging_index, hidden, hidden_start)
    if constants.block_n > 0:
        if args.bias2 is not None:
            acc += tiles.load_vector(args.bias2, _make_indices(constants.block_n)[1])[None, :]
        if args.adds_residual_or_grad:
            acc += _load_from_smem(tile.residual_or_grad_buffer)
        staging_index = _store_output(args.out, tile, staging_index, acc, 0, args.residual)
    return ConsumerState(stage, phase, staging_index, state.norm_weight_sums, state.norm_bias_sums)


@gluon.jit
def compute_backward_tile(
    args: "ConsumerArguments",
    tile: "BackToBackTile",
    weights: "WeightPipeline",
    state: "ConsumerState",
    activation: "Activation",
    CONSUMER_INDEX: gl.constexpr,
    constants: "Sm90BackToBackConstants",
) -> "ConsumerState":
    """Compute what `back_to_back_backward_kernel` does, for the rows of `tile`."""
    stage, phase, staging_index = state.stage, state.phase, state.staging_index
    norm_weight_sums, norm_bias_sums = state.norm_weight_sums, state.norm_bias_sums
    rows, k_indices = _make_indices(constants.block_k)
    x = _load_from_smem(tile.input_buffer)
    if constants.has_norm:
        norm_weight, norm_bias = row_math.load_affine(args.norm, k_indices)
        x = norm_math.compute_x_hat(x, args.input, args.norm, tile.first_row + rows)[0] * norm_weight + norm_bias
        x = gl.where(k_indices[None, :] < args.input.cols, x, 0.0)
        staging_index = _store_output(args.normalized, tile, staging_index, x, 0)
    a = _to_a_operand(x, tile.input_buffer.dtype, 64)
    acc = pipeline.make_accumulator(constants.block_k)
    for hidden_start in range(0, tile.hidden_size, 64):
        bias = None if args.bias1 is None else _load_bias(args.bias1, hidden_start)
        mbarrier.wait(weights.full_barriers.index(stage), phase)
        weight1_t = pipeline.as_matrix(weights.weight1_buffers.index(stage), not constants.weight1_transposed)
        if constants.block_n > 0:
            weight1 = pipeline.as_matrix(weights.weight1_buffers.index(stage), constants.weight1_transposed)
            weight2_t = pipeline.as_matrix(weights.operand2_buffers.index(stage), not constants.weight2_transposed)
            hidden_acc = warpgroup_mma(a, weight1, pipeline.make_accumulator(64), use_acc=False, is_async=True)
            grad_output = pipeline.as_matrix(tile.residual_or_grad_buffer, False)
            hidden_grad = warpgroup_mma(
                grad_output, weight2_t, pipeline.make_accumulator(64), use_acc=False, is_async=True
            )
            hidden_acc, hidden_grad = warpgroup_mma_wait(0, (hidden_acc, hidden_grad))
            preactivation_grad, hidden, _ = apply_activation_backward(hidden_grad, bias, hidden_acc, activation)
            staging_index = _store_output(args.hidden, tile, staging_index, hidden, hidden_start)
            staging_index = _store_output(
                args.preactivation_grad, tile, staging_index, preactivation_grad, hidden_start
            )
            acc = warpgroup_mma(_to_a_operand(preactivation_grad, a.dtype, constants.block_k), weight1_t, acc)
        else:
            grad_output = pipeline.as_matrix(weights.operand2_buffers.index(2 * stage + CONSUMER_INDEX), False)
            acc = warpgroup_mma(grad_output, weight1_t, acc)
        mbarrier.arrive(weights.empty_barriers.index(stage))
        stage, phase = pipeline.advance_stage(stage, phase, constants.num_weight_stages)
    if constants.has_norm:
        if args.norm_bias_sums is not None:
            norm_bias_sums = _add_warp_sums(norm_bias_sums, acc)
        # `x_hat` and the norm's weight are loaded again, so that they hold no registers during the mainloop.
        x_hat, rstd = norm_math.compute_x_hat(
            _load_from_smem(tile.input_buffer), args.input, args.norm, tile.first_row + rows
        )
        if args.norm_weight_sums is not None:
            norm_weight_sums = _add_warp_sums(norm_weight_sums, acc * x_hat)
        x_hat_grad = gl.where(
            k_indices[None, :] < args.input.cols, acc * row_math.load_affine(args.norm, k_indices)[0], 0.0
        )
        grad_dot_x_hat, grad_sum = gl.sum(x_hat_grad * x_hat, 1), gl.sum(x_hat_grad, 1)
        acc = norm_math.compute_input_grad(x_hat_grad, x_hat, rstd, grad_dot_x_hat, grad_sum, args.input, args.norm)
    if args.adds_residual_or_grad:
        acc += _load_from_smem(tile.residual_or_grad_buffer)
    staging_index = _store_output(args.out, tile, staging_index, acc, 0)
    return ConsumerState(stage, phase, staging_index, norm_weight_sums, norm_bias_sums)

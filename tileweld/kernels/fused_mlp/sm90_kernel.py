"""The persistent, warp-specialized back-to-back GEMM kernel for sm90, in Gluon.

A producer warp loads a tile of 128 rows by TMA, and then the weights for 64 hidden columns at a time. Two consumer
warpgroups take 64 rows each and do not synchronize with each other, so one's activation overlaps the other's MMAs.

Nsight Compute shows that the kernel is latency-bound, with two warps per scheduler. Overlapping the MMAs of one
warpgroup gains nothing.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from tileweld.compat.gluon import tma_load
from tileweld.kernels.common import pipeline, tiles
from tileweld.kernels.common.activations import Activation
from tileweld.kernels.fused_mlp.sm90_mainloop import (
    BackToBackTile,
    ConsumerArguments,
    ConsumerState,
    Sm90BackToBackConstants,
    WeightPipeline,
)


class LoadDescriptors(NamedTuple):
    """The TMA descriptors of the producer."""

    input: Any
    # Loaded with the input rows: the residual in forward, `grad_output` in backward with `weight2`.
    residual_or_grad: Any
    weight1: Any
    weight2: Any
    grad_output: Any  # loaded with the weights, in backward without `weight2`


class LoopBounds(NamedTuple):
    tile_count: Any
    hidden_size: Any


class InputPipeline(NamedTuple):
    """A stage holds one tile of rows, as one buffer per consumer."""

    input_buffers: Any
    residual_or_grad_buffers: Any
    full_barriers: Any
    empty_barriers: Any


@gluon.jit
def _load_for_consumers(
    descriptor: "Any", buffers: "Any", stage: "gl.tensor", row: "gl.tensor", col: "gl.tensor", full_barrier: "Any"
) -> None:
    for consumer in gl.static_range(2):
        tma_load(descriptor, (0, 0, row + 64 * consumer, col), full_barrier, buffers.index(2 * stage + consumer))


@gluon.jit
def _run_producer(
    descriptors: "LoadDescriptors",
    inputs: "InputPipeline",
    weights: "WeightPipeline",
    bounds: "LoopBounds",
    constants: "Sm90BackToBackConstants",
) -> None:
    RESIDUAL_OR_GRAD_WIDTH: gl.constexpr = 0 if descriptors.residual_or_grad is None else constants.block_n
    GRAD_ROWS: gl.constexpr = 0 if descriptors.grad_output is None else 128
    ITEMSIZE: gl.constexpr = descriptors.input.dtype.primitive_bitwidth // 8
    INPUT_STAGE_BYTES: gl.constexpr = 128 * (constants.block_k + RESIDUAL_OR_GRAD_WIDTH) * ITEMSIZE
    WEIGHT_STAGE_BYTES: gl.constexpr = 64 * (constants.block_k + constants.block_n + GRAD_ROWS) * ITEMSIZE
    input_stage, input_phase = 0, 1
    stage, phase = 0, 1
    for tile_index in range(gl.program_id(0), gl.cast(bounds.tile_count, gl.int32), gl.num_programs(0)):
        mbarrier.wait(inputs.empty_barriers.index(input_stage), input_phase)
        input_barrier = inputs.full_barriers.index(input_stage)
        mbarrier.expect(input_barrier, INPUT_STAGE_BYTES)
        first_row = tile_index * 128
        _load_for_consumers(descriptors.input, inputs.input_buffers, input_stage, first_row, 0, input_barrier)
        if descriptors.residual_or_grad is not None:
            _load_for_consumers(
                descriptors.residual_or_grad, inputs.residual_or_grad_buffers, input_stage, first_row, 0, input_barrier
            )
        input_stage, input_phase = pipeline.advance_stage(input_stage, input_phase, constants.num_input_stages)
        for hidden_start in range(0, gl.cast(bounds.hidden_size, gl.int32), 64):
            mbarrier.wait(weights.empty_barriers.index(stage), phase)
            full_barrier = weights.full_barriers.index(stage)
            mbarrier.expect(full_barrier, WEIGHT_STAGE_BYTES)
            tma_load(
                descriptors.weight1,
                (0, 0, hidden_start, 0) if constants.weight1_transposed else (0, 0, 0, hidden_start),
                full_barrier,
                weights.weight1_buffers.index(stage),
            )
            if descriptors.weight2 is not None:
                tma_load(
                    descriptors.weight2,
                    (0, 0, 0, hidden_start) if constants.weight2_transposed else (0, 0, hidden_start, 0),
                    full_barrier,
                    weights.operand2_buffers.index(stage),
                )
            if descriptors.grad_output is not None:
                _load_for_consumers(
                    descriptors.grad_output, weights.operand2_buffers, stage, first_row, hidden_start, full_barrier
                )
            stage, phase = pipeline.advance_stage(stage, phase, constants.num_weight_stages)


@gluon.jit
def _run_consumer(
    args: "ConsumerArguments",
    inputs: "InputPipeline",
    weights: "WeightPipeline",
    staging_buffers: "Any",
    bounds: "LoopBounds",
    activation: "Activation",
    COMPUTE_TILE: gl.constexpr,
    CONSUMER_INDEX: gl.constexpr,
    constants: "Sm90BackToBackConstants",
) -> None:
    input_stage, input_phase = 0, 0
    sums_layout: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0])  # one row per warp
    state = ConsumerState(
        stage=0,
        phase=0,
        staging_index=0,
        norm_weight_sums=gl.zeros((4, constants.block_k), gl.float32, sums_layout),
        norm_bias_sums=gl.zeros((4, constants.block_k), gl.float32, sums_layout),
    )
    for tile_index in range(gl.program_id(0), gl.cast(bounds.tile_count, gl.int32), gl.num_programs(0)):
        mbarrier.wait(inputs.full_barriers.index(input_stage), input_phase)
        tile = BackToBackTile(
            input_buffer=inputs.input_buffers.index(2 * input_stage + CONSUMER_INDEX),
            residual_or_grad_buffer=inputs.residual_or_grad_buffers.index(2 * input_stage + CONSUMER_INDEX),
            staging_buffers=staging_buffers,
            first_row=tile_index * 128 + 64 * CONSUMER_INDEX,
            hidden_size=gl.cast(bounds.hidden_size, gl.int32),
        )
        state = COMPUTE_TILE(args, tile, weights, state, activation, CONSUMER_INDEX, constants)
        fence_async_shared()
        mbarrier.arrive(inputs.empty_barriers.index(input_stage))
        input_stage, input_phase = pipeline.advance_stage(input_stage, input_phase, constants.num_input_stages)
    k_indices = gl.arange(0, constants.block_k, gl.SliceLayout(0, sums_layout))
    sums_row = 2 * gl.program_id(0) + CONSUMER_INDEX
    tiles.store_column_sums(args.norm_weight_sums, sums_row, k_indices, state.norm_weight_sums)
    tiles.store_column_sums(args.norm_bias_sums, sums_row, k_indices, state.norm_bias_sums)
    tma.store_wait(0)


@gluon.jit
def back_to_back_sm90_kernel(
    descriptors: "LoadDescriptors",
    args: "ConsumerArguments",
    bounds: "LoopBounds",
    activation: "Activation",
    COMPUTE_TILE: gl.constexpr,
    constants: "Sm90BackToBackConstants",
    USE_PDL: gl.constexpr,
) -> None:
    """One program per SM applies COMPUTE_TILE, forward or backward, to every `num_programs`-th tile of 128 rows.

    Each input and output row moves to or from global memory once. The weights are read from L2 for every tile.
    """
    INPUT_STAGES: gl.constexpr = constants.num_input_stages
    WEIGHT_STAGES: gl.constexpr = constants.num_weight_stages
    input_buffers = pipeline.allocate_smem_buffers(descriptors.input, 2 * INPUT_STAGES)
    if descriptors.residual_or_grad is not None:
        residual_or_grad_buffers = pipeline.allocate_smem_buffers(descriptors.residual_or_grad, 2 * INPUT_STAGES)
    else:
        residual_or_grad_buffers = input_buffers
    weight1_buffers = pipeline.allocate_smem_buffers(descriptors.weight1, WEIGHT_STAGES)
    if descriptors.weight2 is not None:
        operand2_buffers = pipeline.allocate_smem_buffers(descriptors.weight2, WEIGHT_STAGES)
    elif descriptors.grad_output is not None:
        operand2_buffers = pipeline.allocate_smem_buffers(descriptors.grad_output, 2 * WEIGHT_STAGES)
    else:
        operand2_buffers = weight1_buffers  # unused
    inputs = InputPipeline(
        input_buffers,
        residual_or_grad_buffers,
        full_barriers=pipeline.allocate_barriers(INPUT_STAGES, 1),
        empty_barriers=pipeline.allocate_barriers(INPUT_STAGES, 2),
    )
    weights = WeightPipeline(
        weight1_buffers,
        operand2_buffers,
        full_barriers=pipeline.allocate_barriers(WEIGHT_STAGES, 1),
        empty_barriers=pipeline.allocate_barriers(WEIGHT_STAGES, 2),
    )
    staging0 = pipeline.allocate_staging_buffers(descriptors.input.dtype, 2)
    staging1 = pipeline.allocate_staging_buffers(descriptors.input.dtype, 2)
    fence_async_shared()
    tiles.wait_for_dependencies(USE_PDL)
    EXTRA_PRODUCER_REGISTERS: gl.constexpr = 8 if constants.block_n > 128 else 0  # the producer spills without them
    gl.warp_specialize(
        [
            (_run_consumer, (args, inputs, weights, staging0, bounds, activation, COMPUTE_TILE, 0, constants)),
            (_run_consumer, (args, inputs, weights, staging1, bounds, activation, COMPUTE_TILE, 1, constants)),
            (_run_producer, (descriptors, inputs, weights, bounds, constants)),
        ],
        [4, 1],
        [240 - EXTRA_PRODUCER_REGISTERS, 24 + EXTRA_PRODUCER_REGISTERS],
    )

"""The sm90 kernel's pipeline: the producer's TMA loads, the consumers' MMAs, and the optional row sums of A."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tileweld.compat.gluon import tma_load
from tileweld.kernels.common import tiles
from tileweld.kernels.common.pipeline import (
    advance_stage,
    as_matrix,
    get_previous_stage,
    reinterpret_smem_buffers,
)
from tileweld.kernels.common.tiles import Matrix
from tileweld.kernels.gemm.scheduler import TileScheduler
from tileweld.kernels.gemm.sm90.constants import ConsumerTile, Sm90GemmConstants, get_batch_coords, get_tma_coords
from tileweld.planning.arguments import ConstexprInt


class Pipeline(NamedTuple):
    a_buffers: Any  # `mma_tiles` per stage
    b_buffers: Any  # one per stage
    full_barriers: Any
    empty_barriers: Any


class PipelineState(NamedTuple):
    stage: Any
    phase: Any


class Sm90Mainloop(NamedTuple):
    """The kernel argument that selects the arithmetic. The functions have the signatures of NATIVE_MAINLOOP's."""

    args: Any  # run-time arguments of `finish`
    stages_per_k_tile: int
    get_operand_coords: Any
    issue: Any  # runs while the consumer holds the order barrier
    finish: Any  # runs after the consumer has released it


@gluon.jit
def run_producer(
    a_descriptors: "tuple",
    b_descriptors: "tuple",
    pipeline: "Pipeline",
    scheduler: "TileScheduler",
    mainloop: "Sm90Mainloop",
    must_wait: "gl.tensor",
    constants: "Sm90GemmConstants",
) -> None:
    """Fill the pipeline's stages. `b_descriptors` has one entry per K segment, per N segment, or per B operand."""
    NUM_B: gl.constexpr = constants.num_b_operands
    STAGE_BYTES: gl.constexpr = (
        constants.mma_tiles * a_descriptors[0].block_type.nbytes + NUM_B * b_descriptors[0].block_type.nbytes
    )
    b_buffers = pipeline.b_buffers
    if NUM_B > 1:
        b_buffers = reinterpret_smem_buffers(b_buffers, b_descriptors[0], NUM_B * constants.num_stages)
    stage = 0
    phase = 1
    item_count = scheduler.get_item_count(scheduler.params)
    for item in range(gl.program_id(0), item_count, scheduler.get_work_stride(scheduler.params)[0]):
        batch_index, tile_m, n_segment, tile_n, split_index = scheduler.get_tile_coords(scheduler.params, item)
        if constants.swap_ab:
            tile_m, tile_n = tile_n, tile_m
        batch_coords = get_batch_coords(scheduler.params, batch_index)
        tiles.wait_for_dependencies(True, must_wait)
        for k_segment in gl.static_range(len(a_descriptors)):
            k_start, k_stop = scheduler.get_k_range(scheduler.params, split_index, k_segment)
            for iteration in range(k_start * mainloop.stages_per_k_tile, k_stop * mainloop.stages_per_k_tile):
                k = iteration // mainloop.stages_per_k_tile * constants.block_k
                a_batch, b_batch = mainloop.get_operand_coords(batch_coords, iteration)
                mbarrier.wait(pipeline.empty_barriers.index(stage), phase)
                full_barrier = pipeline.full_barriers.index(stage)
                mbarrier.expect(full_barrier, STAGE_BYTES)
                col = tile_n * (constants.mma_n // NUM_B)
                coords = get_tma_coords(b_batch, constants.b_batch_mask, k, col, constants.b_transposed)
                for index in gl.static_range(len(b_descriptors) // len(a_descriptors)):
                    buffer = b_buffers.index(stage * NUM_B + index % NUM_B)
                    tma_load(
                        b_descriptors[k_segment + index], coords, full_barrier, buffer, n_segment == index // NUM_B
                    )
                for mma_tile in gl.static_range(constants.mma_tiles):
                    row = (tile_m * constants.mma_tiles + mma_tile) * constants.mma_m
                    coords = get_tma_coords(a_batch, constants.a_batch_mask, row, k, constants.a_transposed)
                    buffer = pipeline.a_buffers.index(stage * constants.mma_tiles + mma_tile)
                    tma_load(a_descriptors[k_segment], coords, full_barrier, buffer)
                stage, phase = advance_stage(stage, phase, constants.num_stages)


@gluon.jit
def _get_operand_coords(batch_coords: "tuple", iteration: "gl.tensor") -> "tuple":
    """Return the leading TMA coordinates of A and of B."""
    return batch_coords, batch_coords


@gluon.jit
def _wait_for_mma(accs: "tuple", PENDING_COUNT: gl.constexpr) -> "tuple":
    result = warpgroup_mma_wait(PENDING_COUNT, accs)
    if len(accs) == 1:
        result = (result,)
    return result


@gluon.jit
def run_mainloop(
    accs: "tuple",
    pipeline: "Pipeline",
    state: "PipelineState",
    k_tiles: "gl.tensor",
    FIRST_MMA_TILE: gl.constexpr,
    constants: "Sm90GemmConstants",
) -> "tuple":
    """Return `accs` plus `k_tiles` stages, and the next state. The last stage's MMAs are still in flight."""
    stage, phase = state
    for k_tile in range(k_tiles):
        mbarrier.wait(pipeline.full_barriers.index(stage), phase)
        b_tile = as_matrix(pipeline.b_buffers.index(stage), constants.b_transposed)
        pending = ()
        for mma_tile in gl.static_range(constants.consumer_mma_tiles):
            a_buffer = pipeline.a_buffers.index(stage * constants.mma_tiles + (FIRST_MMA_TILE + mma_tile))
            a_tile = as_matrix(a_buffer, constants.a_transposed)
            pending += (warpgroup_mma(a_tile, b_tile, accs[mma_tile], is_async=True),)
        accs = _wait_for_mma(pending, constants.consumer_mma_tiles)  # for the previous stage, which is then free
        mbarrier.arrive(pipeline.empty_barriers.index(get_previous_stage(stage, constants.num_stages)), pred=k_tile > 0)
        stage, phase = advance_stage(stage, phase, constants.num_stages)
    return accs, PipelineState(stage, phase)


@gluon.jit
def release_last_stage(
    accs: "tuple", pipeline: "Pipeline", state: "PipelineState", constants: "Sm90GemmConstants"
) -> "tuple":
    """Return `accs` once the MMAs that `run_mainloop` left in flight have completed."""
    accs = _wait_for_mma(accs, 0)
    mbarrier.arrive(pipeline.empty_barriers.index(get_previous_stage(state.stage, constants.num_stages)))
    return accs


@gluon.jit
def _finish_mainloop(
    accs: "tuple",
    pipeline: "Pipeline",
    state: "PipelineState",
    args: "tuple",
    scheduler: "TileScheduler",
    tile: "ConsumerTile",
    split_index: "gl.tensor",
    constants: "Sm90GemmConstants",
) -> "tuple":
    """Return the accumulators for the epilogue."""
    return release_last_stage(accs, pipeline, state, constants)


NATIVE_MAINLOOP = Sm90Mainloop((), ConstexprInt(1), _get_operand_coords, run_mainloop, _finish_mainloop)


@gluon.jit
def _sum_along_k(buffer: "Any", layout: gl.constexpr) -> "gl.tensor":
    """Return each warp's partial sums of a transposed MMA tile of A. No value moves between threads."""
    BLOCK_K: gl.constexpr = buffer.shape[2]
    WIDTH: gl.constexpr = buffer.shape[3]
    sums = gl.sum(as_matrix(buffer, False).slice(0, 16).load(layout).to(gl.float32).reshape(8, 2, WIDTH), 0)
    for k in gl.static_range(16, BLOCK_K, 16):
        sums += gl.sum(as_matrix(buffer, False).slice(k, 16).load(layout).to(gl.float32).reshape(8, 2, WIDTH), 0)
    return gl.convert_layout(sums, layout, assert_trivial=True)


@gluon.jit
def run_a_row_sums(
    partial_sums: "Matrix", pipeline: "Pipeline", scheduler: "TileScheduler", constants: "Sm90GemmConstants"
) -> None:
    """Two extra warps sum A along K from the pipeline's stages, which gives a bias gradient with no extra loads.

    All tiles with one `tile_m` load the same A, so they divide its K tiles, and each stores one row of `partial_sums`.
    """
    layout: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [2, 1], [1, 0])
    stage = 0
    phase = 0
    stride, k_tiles = scheduler.get_work_stride(scheduler.params)
    for item in range(gl.program_id(0), scheduler.get_item_count(scheduler.params), stride):
        coords = scheduler.get_tile_coords(scheduler.params, item)
        sums = ()
        for _mma_tile in gl.static_range(constants.mma_tiles):
            sums += (gl.zeros((2, constants.mma_m), gl.float32, layout),)
        for k_tile in range(k_tiles):
            mbarrier.wait(pipeline.full_barriers.index(stage), phase)
            new_sums = ()
            for mma_tile in gl.static_range(constants.mma_tiles):
                tile_sums = sums[mma_tile]
                if (k_tile + mma_tile) % scheduler.params.tiles_n == coords.tile_n:
                    buffer = pipeline.a_buffers.index(stage * constants.mma_tiles + mma_tile)
                    tile_sums += _sum_along_k(buffer, layout)
                new_sums += (tile_sums,)
            sums = new_sums
            fence_async_shared()
            mbarrier.arrive(pipeline.empty_barriers.index(stage))
            stage, phase = advance_stage(stage, phase, constants.num_stages)
        for mma_tile in gl.static_range(constants.mma_tiles):
            first_row = (coords.tile_m * constants.mma_tiles + mma_tile) * constants.mma_m
            rows = first_row + gl.arange(0, constants.mma_m, gl.SliceLayout(0, layout))
            # The only possible batch dimension is that of the splits.
            partial_index = coords.batch_index * scheduler.params.tiles_n + coords.tile_n
            tiles.store_column_sums(partial_sums, partial_index, rows, sums[mma_tile])

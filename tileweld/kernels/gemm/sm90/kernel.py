"""The sm90 GEMM kernel: a producer warp loads by TMA, while two consumer warpgroups run the MMAs and the epilogue.

The consumers either cooperate on each tile, or alternate between tiles (ping-pong), so that one's epilogue overlaps
the other's mainloop. With GELU's backward, the epilogue outlasts that mainloop. Nsight Compute shows it stalling on
instruction fetch, but as a loop it is no faster.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from tileweld.kernels.common import tiles
from tileweld.kernels.common.pipeline import allocate_barriers, allocate_smem_buffers, make_accumulator
from tileweld.kernels.common.tiles import Matrix
from tileweld.kernels.epilogue.device import load_scalars
from tileweld.kernels.epilogue.params import EpilogueParams
from tileweld.kernels.gemm.scheduler import TileScheduler
from tileweld.kernels.gemm.sm90.constants import ConsumerTile, Sm90GemmConstants, TileOrigin
from tileweld.kernels.gemm.sm90.epilogue import (
    EpilogueSmem,
    allocate_epilogue_smem,
    load_row_vector,
    prefetch_input_tiles,
    run_epilogue,
    stage_row_vectors,
)
from tileweld.kernels.gemm.sm90.mainloop import Pipeline, PipelineState, Sm90Mainloop, run_a_row_sums, run_producer


@gluon.jit
def run_consumer(
    pipeline: "Pipeline",
    order_barriers: "Any",
    scheduler: "TileScheduler",
    mainloop: "Sm90Mainloop",
    epilogue: "EpilogueParams",
    must_wait: "gl.tensor",
    smem: "EpilogueSmem",
    CONSUMER_INDEX: gl.constexpr,
    constants: "Sm90GemmConstants",
) -> None:
    # Of the program's items, this consumer takes those at ITEM_START + i * ITEM_STEP.
    ITEM_START: gl.constexpr = CONSUMER_INDEX if constants.pingpong else 0
    ITEM_STEP: gl.constexpr = 2 if constants.pingpong else 1
    FIRST_MMA_TILE: gl.constexpr = CONSUMER_INDEX * (constants.mma_tiles - constants.consumer_mma_tiles)
    tile_count = 0
    stride, k_tiles = scheduler.get_work_stride(scheduler.params)
    item_count = scheduler.get_item_count(scheduler.params)
    for item in range(gl.program_id(0) + ITEM_START * stride, item_count, ITEM_STEP * stride):
        coords = scheduler.get_tile_coords(scheduler.params, item)
        if constants.swap_ab:
            row = coords.tile_m * constants.mma_n
            col = (coords.tile_n * constants.mma_tiles + FIRST_MMA_TILE) * constants.mma_m
        else:
            row = (coords.tile_m * constants.mma_tiles + FIRST_MMA_TILE) * constants.mma_m
            col = coords.tile_n * (constants.mma_n // constants.num_b_operands)
        tiles.wait_for_dependencies(True, must_wait)
        scalars = load_scalars(epilogue)
        row_vectors = [load_row_vector(vectors, coords.n_segment, col, constants) for vectors in epilogue.row_vectors]
        subtile_count = tile_count * (constants.subtiles_m * constants.subtiles_n)
        tile = ConsumerTile(TileOrigin(coords.batch_index, row, col), coords.n_segment, subtile_count)
        prefetch_input_tiles(epilogue, smem, scheduler.params, tile, constants)
        stage_count = gl.cast((tile_count * ITEM_STEP + ITEM_START) * k_tiles * mainloop.stages_per_k_tile, gl.int32)
        state = PipelineState(stage_count % constants.num_stages, stage_count // constants.num_stages & 1)
        accs = ()
        for _mma_tile in gl.static_range(constants.consumer_mma_tiles):
            accs += (make_accumulator(constants.mma_n, constants.mma_k),)
        if constants.pingpong:
            mbarrier.wait(order_barriers.index(CONSUMER_INDEX), (tile_count & 1) ^ (1 - CONSUMER_INDEX))
        accs, state = mainloop.issue(accs, pipeline, state, k_tiles, FIRST_MMA_TILE, constants)
        if constants.pingpong:
            mbarrier.arrive(order_barriers.index(1 - CONSUMER_INDEX))
        stage_row_vectors(row_vectors, smem)
        accs = mainloop.finish(accs, pipeline, state, mainloop.args, scheduler, tile, coords.split_index, constants)
        run_epilogue(accs, scalars, epilogue, smem, scheduler.params, tile, constants)
        tile_count += 1  # noqa: SIM113 - device code has no enumerate
    tma.store_wait(0)


@gluon.jit
def gemm_sm90_kernel(
    a_descriptors: "tuple",
    b_descriptors: "tuple",
    mainloop: "Sm90Mainloop",
    epilogue: "EpilogueParams",
    a_row_sums: "Matrix | None",
    scheduler: "TileScheduler",
    constants: "Sm90GemmConstants",
    second_constants: "Sm90GemmConstants",
    wait_at_entry: "gl.tensor",
    USE_PDL: gl.constexpr,
) -> None:
    """A persistent kernel: one program per SM computes the work items that `scheduler` assigns to it.

    For each item, it reads `block_m` rows of A and `block_n` columns of B through L2, and stores each output once.
    `second_constants` is for the second consumer, which has fewer MMA tiles if they share an odd number.
    """
    NUM_STAGES: gl.constexpr = constants.num_stages
    B_ROWS: gl.constexpr = constants.mma_n if constants.b_transposed else constants.block_k
    B_COLS: gl.constexpr = constants.block_k if constants.b_transposed else constants.mma_n
    READER_COUNT: gl.constexpr = (1 if constants.pingpong else 2) + (a_row_sums is not None)  # of one stage
    pipeline = Pipeline(
        allocate_smem_buffers(a_descriptors[0], NUM_STAGES * constants.mma_tiles),
        gl.allocate_shared_memory(b_descriptors[0].dtype, [NUM_STAGES, 1, 1, B_ROWS, B_COLS], b_descriptors[0].layout),
        allocate_barriers(NUM_STAGES, 1),
        allocate_barriers(NUM_STAGES, READER_COUNT),
    )
    # Cooperative consumers need no order barriers, and unused barriers must not be allocated.
    order_barriers = allocate_barriers(2, 1) if constants.pingpong else pipeline.full_barriers
    first_smem = allocate_epilogue_smem(epilogue, constants)
    second_smem = allocate_epilogue_smem(epilogue, constants)
    fence_async_shared()
    must_wait = wait_at_entry != 0  # each partition waits separately, after it has computed its first coordinates
    PRODUCER_REGISTERS: gl.constexpr = 504 - 2 * constants.consumer_registers
    # Triton cannot assign a tuple of constants to a variable, so the partitions' arguments are written out.
    # fmt: off
    if a_row_sums is None:
        gl.warp_specialize(
            [
                (run_consumer, (pipeline, order_barriers, scheduler, mainloop, epilogue, must_wait,
                                first_smem, 0, constants)),
                (run_consumer, (pipeline, order_barriers, scheduler, mainloop, epilogue, must_wait,
                                second_smem, 1, second_constants)),
                (run_producer, (a_descriptors, b_descriptors, pipeline, scheduler, mainloop, must_wait, constants)),
            ],
            [4, 1],
            [constants.consumer_registers, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (run_consumer, (pipeline, order_barriers, scheduler, mainloop, epilogue, must_wait,
                                first_smem, 0, constants)),
                (run_consumer, (pipeline, order_barriers, scheduler, mainloop, epilogue, must_wait,
                                second_smem, 1, second_constants)),
                (run_a_row_sums, (a_row_sums, pipeline, scheduler, constants)),
                (run_producer, (a_descriptors, b_descriptors, pipeline, scheduler, mainloop, must_wait, constants)),
            ],
            [4, 2, 1],
            [constants.consumer_registers, PRODUCER_REGISTERS, PRODUCER_REGISTERS],
        )
    # fmt: on
    tiles.wait_at_exit(USE_PDL)

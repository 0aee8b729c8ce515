"""The sm90 GEMM's epilogue: a consumer processes its accumulators one subtile at a time, through its own shared memory.

In `EpilogueParams`, each row vector is a tuple with a Vector per N segment, and `outs` has an output per N segment.
Input tiles are TMA descriptors. So are the outputs, unless `constants.store_vector_size` is set. The other kinds use
pointers. Subtiles are numbered along M first, so that a column sum is complete before the next one starts.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tileweld.compat.gluon import tma_load, tma_store
from tileweld.kernels.common import pipeline, tiles
from tileweld.kernels.epilogue import device
from tileweld.kernels.epilogue.params import EpilogueParams
from tileweld.kernels.gemm.scheduler import TileSchedulerParams
from tileweld.kernels.gemm.sm90.constants import (
    ConsumerTile,
    Sm90GemmConstants,
    TileOrigin,
    get_batch_coords,
    get_tma_coords,
)


class EpilogueSmem(NamedTuple):
    """One consumer's shared memory."""

    staging_buffers: Any
    row_vector_buffers: tuple[Any, ...]
    input_buffers: Any  # two for a single input tile, and otherwise one for each; () if there is none
    input_barriers: Any


@gluon.jit
def allocate_epilogue_smem(epilogue: "EpilogueParams", constants: "Sm90GemmConstants") -> "EpilogueSmem":
    DTYPE: gl.constexpr = (
        epilogue.outs[0].pointer.dtype.element_ty if constants.store_vector_size > 0 else epilogue.outs[0].dtype
    )
    staging_buffers = pipeline.allocate_staging_buffers(DTYPE, constants.num_staging_buffers)
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    row_vector_buffers = [
        gl.allocate_shared_memory(gl.float32, [constants.row_vector_size], layout) for _ in epilogue.row_vectors
    ]
    input_buffers, input_barriers = (), ()
    if len(epilogue.input_tiles) > 0:
        BUFFER_COUNT: gl.constexpr = constants.input_stages * len(epilogue.input_tiles)
        input_buffers = pipeline.allocate_smem_buffers(epilogue.input_tiles[0], BUFFER_COUNT)
        input_barriers = pipeline.allocate_barriers(BUFFER_COUNT, 1)
    return EpilogueSmem(staging_buffers, row_vector_buffers, input_buffers, input_barriers)


@gluon.jit
def load_row_vector(
    vectors: "tuple", n_segment: "gl.tensor", col: "gl.tensor", constants: "Sm90GemmConstants"
) -> "gl.tensor":
    """Load a consumer's columns of `vectors[n_segment]`, in a layout that takes few registers during the mainloop."""
    cols = col + gl.arange(0, constants.row_vector_size, gl.BlockedLayout([1], [32], [4], [0]))
    values = gl.zeros_like(cols, dtype=gl.float32)
    for index in gl.static_range(len(vectors)):
        if n_segment == index:
            values = tiles.load_vector(vectors[index], cols)
    return values


@gluon.jit
def stage_row_vectors(row_vectors: "list", smem: "EpilogueSmem") -> None:
    for index in gl.static_range(len(row_vectors)):
        smem.row_vector_buffers[index].store(row_vectors[index])


@gluon.jit
def _get_subtile_origin(tile: "ConsumerTile", SUBTILE: gl.constexpr, constants: "Sm90GemmConstants") -> "TileOrigin":
    row = tile.origin.row + SUBTILE % constants.subtiles_m * constants.mma_m
    col = tile.origin.col + SUBTILE // constants.subtiles_m * constants.subtile_n
    return TileOrigin(tile.origin.batch_index, row, col)


@gluon.jit
def _get_subtile_tma_coords(params: "TileSchedulerParams", origin: "TileOrigin") -> "tuple":
    return get_tma_coords(get_batch_coords(params, origin.batch_index), 3, origin.row, origin.col, False)


@gluon.jit
def _start_input_load(
    descriptor: "Any",
    buffer_index: "gl.tensor",
    smem: "EpilogueSmem",
    params: "TileSchedulerParams",
    tile: "ConsumerTile",
    SUBTILE: gl.constexpr,
    constants: "Sm90GemmConstants",
) -> None:
    if constants.subtiles_m * constants.subtiles_n > SUBTILE:
        coords = _get_subtile_tma_coords(params, _get_subtile_origin(tile, SUBTILE, constants))
        barrier = smem.input_barriers.index(buffer_index)
        mbarrier.expect(barrier, descriptor.block_type.nbytes)
        tma_load(descriptor, coords, barrier, smem.input_buffers.index(buffer_index))


@gluon.jit
def prefetch_input_tiles(
    epilogue: "EpilogueParams",
    smem: "EpilogueSmem",
    params: "TileSchedulerParams",
    tile: "ConsumerTile",
    constants: "Sm90GemmConstants",
) -> None:
    """Start loading the first subtiles into every input buffer, so that the loads overlap the mainloop."""
    for subtile in gl.static_range(constants.input_stages):
        for index in gl.static_range(len(epilogue.input_tiles)):
            buffer_index = index + ((tile.subtile_count + subtile) & (constants.input_stages - 1))
            _start_input_load(epilogue.input_tiles[index], buffer_index, smem, params, tile, subtile, constants)


@gluon.jit
def _load_input_subtiles(
    epilogue: "EpilogueParams",
    smem: "EpilogueSmem",
    params: "TileSchedulerParams",
    tile: "ConsumerTile",
    SUBTILE: gl.constexpr,
    layout: gl.constexpr,
    constants: "Sm90GemmConstants",
) -> "list":
    """Read each input tile's subtile from its buffer, then start loading a later subtile into that buffer."""
    subtile_count = tile.subtile_count + SUBTILE
    subtiles = []
    for index in gl.static_range(len(epilogue.input_tiles)):
        buffer_index = index + (subtile_count & (constants.input_stages - 1))
        mbarrier.wait(smem.input_barriers.index(buffer_index), (subtile_count >> (constants.input_stages - 1)) & 1)
        subtile = pipeline.as_matrix(smem.input_buffers.index(buffer_index), False).load(layout)
        fence_async_shared()
        subtiles += [subtile.to(gl.float32)]
        _start_input_load(
            epilogue.input_tiles[index], buffer_index, smem, params, tile, SUBTILE + constants.input_stages, constants
        )
    return subtiles


@gluon.jit
def _store_subtile(
    outputs: "tuple",
    n_segment: "gl.tensor",
    subtile: "gl.tensor",
    store_count: "gl.tensor",
    smem: "EpilogueSmem",
    params: "TileSchedulerParams",
    origin: "TileOrigin",
    constants: "Sm90GemmConstants",
) -> None:
    """Store `subtile` to `outputs[n_segment]`. Consecutive stores use the staging buffers in rotation."""
    buffer = smem.staging_buffers.index(store_count & (constants.num_staging_buffers - 1))
    if constants.store_vector_size > 0:  # there is one segment; the buffer only makes the stores coalesced
        staged = pipeline.as_matrix(buffer, False)
        staged.store(subtile.to(buffer.dtype))
        THREADS_PER_ROW: gl.constexpr = min(constants.subtile_n // constants.store_vector_size, 32)
        layout: gl.constexpr = gl.BlockedLayout(
            [1, constants.store_vector_size], [32 // THREADS_PER_ROW, THREADS_PER_ROW], [4, 1], [1, 0]
        )
        rows = origin.row + gl.arange(0, constants.mma_m, gl.SliceLayout(1, layout))
        cols = origin.col + gl.arange(0, constants.subtile_n, gl.SliceLayout(0, layout))
        tiles.store(outputs[0], (origin.batch_index, params.batch_sizes), rows, cols, staged.load(layout))
    else:
        pipeline.store_to_staging_buffer(buffer, subtile, constants.num_staging_buffers)
        coords = _get_subtile_tma_coords(params, origin)
        for index in gl.static_range(len(outputs)):
            if n_segment == index:
                tma_store(outputs[index], coords, buffer)


@gluon.jit
def _to_output_layout(subtile: "gl.tensor", constants: "Sm90GemmConstants") -> "gl.tensor":
    """Return an accumulator's subtile with the output's axes. No value moves between registers."""
    layout: gl.constexpr = pipeline.make_accumulator(constants.subtile_n).type.layout
    subtile = gl.convert_layout(subtile, layout, assert_trivial=True)
    if constants.swap_ab:
        subtile = subtile.permute(1, 0)
    return subtile


@gluon.jit
def _run_subtile(
    acc_row: "tuple",
    scalars: "list",
    epilogue: "EpilogueParams",
    smem: "EpilogueSmem",
    params: "TileSchedulerParams",
    tile: "ConsumerTile",
    SUBTILE: gl.constexpr,
    constants: "Sm90GemmConstants",
) -> "list":
    """Run the epilogue on one subtile, and return the summands of its column sums.

    `acc_row` has the subtiles along N that share its rows, followed by those of the second accumulator.
    """
    SUBTILE_N: gl.constexpr = SUBTILE // constants.subtiles_m
    WIDTH: gl.constexpr = constants.subtile_n
    acc = _to_output_layout(acc_row[SUBTILE_N], constants)
    layout: gl.constexpr = acc.type.layout
    origin = _get_subtile_origin(tile, SUBTILE, constants)
    batch_coords = (origin.batch_index, params.batch_sizes)
    rows = origin.row + gl.arange(0, constants.mma_m, gl.SliceLayout(1, layout))
    cols = origin.col + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))

    inputs = scalars + [
        buffer.slice(SUBTILE_N * WIDTH, WIDTH).load(gl.SliceLayout(0, layout))[None, :]
        for buffer in smem.row_vector_buffers
    ]
    inputs += [device.load_column_vector(vector, batch_coords, rows) for vector in epilogue.column_vectors]
    inputs += _load_input_subtiles(epilogue, smem, params, tile, SUBTILE, layout, constants)
    if constants.num_b_operands == 2:
        inputs += [_to_output_layout(acc_row[constants.subtiles_n + SUBTILE_N], constants)]
    results = device.apply_op(acc, inputs, epilogue.op)

    store_count = (tile.subtile_count + SUBTILE) * (1 + len(epilogue.output_tiles))
    _store_subtile(epilogue.outs, tile.n_segment, results[0], store_count, smem, params, origin, constants)
    for index in gl.static_range(len(epilogue.output_tiles)):
        result = results[epilogue.op.output_tile_indices[index]]
        _store_subtile(
            (epilogue.output_tiles[index],), 0, result, store_count + 1 + index, smem, params, origin, constants
        )
    # A row of partial sums per subtile needs no registers between subtiles, and suits every way to divide a tile.
    device.store_row_sums(results, epilogue, (batch_coords, rows, cols), origin.col // WIDTH)
    summands = device.get_column_summands(results, epilogue, rows, cols)
    if constants.swap_ab:  # a column is within one warp, so reducing it now is cheap and frees registers
        summands = [gl.sum(summand, 0)[None, :] for summand in summands]
    return summands


@gluon.jit
def run_epilogue(
    accs: "tuple",
    scalars: "list",
    epilogue: "EpilogueParams",
    smem: "EpilogueSmem",
    params: "TileSchedulerParams",
    tile: "ConsumerTile",
    constants: "Sm90GemmConstants",
) -> None:
    """Apply the epilogue to a consumer's accumulators, and store one row of partial column sums for them."""
    SUBTILES_M: gl.constexpr = constants.subtiles_m
    acc_rows = [pipeline.split_subtiles(acc, constants.subtile_n) for acc in accs]
    if constants.swap_ab:
        acc_columns, acc_rows = acc_rows, ()
        for subtile_m in gl.static_range(SUBTILES_M):
            acc_rows += ([acc_column[subtile_m] for acc_column in acc_columns],)
    for subtile_n in gl.static_range(constants.subtiles_n):
        sums = _run_subtile(acc_rows[0], scalars, epilogue, smem, params, tile, subtile_n * SUBTILES_M, constants)
        for subtile_m in gl.static_range(1, SUBTILES_M):
            summands = _run_subtile(
                acc_rows[subtile_m],
                scalars,
                epilogue,
                smem,
                params,
                tile,
                subtile_n * SUBTILES_M + subtile_m,
                constants,
            )
            sums = device.add_summands(sums, summands)
        if len(sums) > 0:
            col = tile.origin.col + subtile_n * constants.subtile_n
            cols = col + gl.arange(0, constants.subtile_n, gl.SliceLayout(0, sums[0].type.layout))
            device.store_column_sums(sums, epilogue, tile.origin.row // (constants.mma_m * SUBTILES_M), cols)

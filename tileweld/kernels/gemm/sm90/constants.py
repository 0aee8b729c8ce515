"""What the sm90 kernel's mainloop and epilogue share: compile-time constants, tile positions and TMA coordinates."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tileweld.kernels.gemm.scheduler import TileSchedulerParams


class Sm90GemmConstants(NamedTuple):
    """Each consumer has its own. With `swap_ab`, A, B and the MMA sizes are those after the swap."""

    consumer_mma_tiles: int  # accumulators of mma_m x mma_n in this consumer
    subtiles_m: int  # this consumer's epilogue subtiles along the output's M
    subtiles_n: int  # and along the output's N
    mma_tiles: int  # in a whole tile
    mma_m: int
    mma_n: int
    mma_k: int
    block_k: int
    num_b_operands: int  # they divide `mma_n` equally; the epilogue gets an accumulator for each
    num_stages: int
    num_staging_buffers: int  # per consumer
    input_stages: int  # buffers per input tile of the epilogue: 2 if there is one such tile, and otherwise 1
    row_vector_size: int  # elements in the buffer of one row vector
    store_vector_size: int  # elements per store if TMA cannot store the outputs, and otherwise 0
    subtile_n: int  # output columns in SWIZZLE_BYTES
    consumer_registers: int  # per thread
    pingpong: bool  # the consumers alternate between tiles; otherwise they cooperate on each
    swap_ab: bool  # the kernel computes B.T @ A.T, so MMA tiles are adjacent along the output's N
    a_transposed: bool
    b_transposed: bool
    a_batch_mask: int  # a bit for each of the two batch dimensions along which the operand is not broadcast
    b_batch_mask: int


class TileOrigin(NamedTuple):
    """The first output element of a consumer's part of a tile."""

    batch_index: Any
    row: Any
    col: Any


class ConsumerTile(NamedTuple):
    """A consumer's part of one work item."""

    origin: TileOrigin
    n_segment: Any
    subtile_count: Any  # epilogue subtiles that the consumer stored before this tile


@gluon.jit
def get_batch_coords(params: "TileSchedulerParams", batch_index: "gl.tensor") -> "tuple":
    """Return the two leading coordinates of every descriptor."""
    outer_index = 0
    if len(params.batch_sizes) > 1:
        outer_index = batch_index // params.batch_sizes[1]
        batch_index = batch_index % params.batch_sizes[1]
    return outer_index, batch_index


@gluon.jit
def get_tma_coords(
    batch_coords: "tuple", BATCH_MASK: gl.constexpr, row: "gl.tensor", col: "gl.tensor", TRANSPOSED: gl.constexpr
) -> "tuple":
    outer = batch_coords[0] if BATCH_MASK & 1 else 0
    inner = batch_coords[1] if BATCH_MASK & 2 else 0
    if TRANSPOSED:
        row, col = col, row
    return gl.cast(outer, gl.int32), gl.cast(inner, gl.int32), gl.cast(row, gl.int32), gl.cast(col, gl.int32)

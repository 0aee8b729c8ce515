"""Device functions that the Gluon kernels share: pipeline stages, barriers, shared memory buffers and accumulators.

A buffer holds the box of one TMA copy, so it has the four dimensions of a descriptor.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from tileweld.compat.gluon import reinterpret_smem
from tileweld.kernels.common import tma as geometry


@gluon.jit
def as_matrix(buffer: "Any", TRANSPOSED: gl.constexpr) -> "Any":
    matrix = buffer.reshape((buffer.shape[2], buffer.shape[3]))
    if TRANSPOSED:
        matrix = matrix.permute((1, 0))
    return matrix


@gluon.jit
def advance_stage(stage: "gl.tensor", phase: "gl.tensor", NUM_STAGES: gl.constexpr) -> "tuple":
    is_last = stage == NUM_STAGES - 1
    return gl.where(is_last, 0, stage + 1), gl.where(is_last, phase ^ 1, phase)


@gluon.jit
def get_previous_stage(stage: "gl.tensor", NUM_STAGES: gl.constexpr) -> "gl.tensor":
    """Triton 3.6 does not carry `previous = stage` through a loop if both start equal, so this recomputes it."""
    return gl.where(stage == 0, NUM_STAGES, stage) - 1


@gluon.jit
def split_subtiles(tile: "gl.tensor", WIDTH: gl.constexpr) -> "tuple":
    """Return `tile` as subtiles of WIDTH columns. No value moves between threads."""
    if tile.shape[1] == WIDTH:
        subtiles = (tile,)
    else:
        left, right = gl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
        subtiles = split_subtiles(left, WIDTH) + split_subtiles(right, WIDTH)
    return subtiles


@gluon.jit
def make_accumulator(MMA_N: gl.constexpr, MMA_K: gl.constexpr = 16) -> "gl.tensor":
    """Return zeros in the layout of a warpgroup MMA. The default MMA_K is that of 16-bit operands.

    MMA_K selects the instruction. It does not affect which thread holds which element.
    """
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, MMA_N, MMA_K])
    MMA_M: gl.constexpr = geometry.MMA_M
    return gl.zeros((MMA_M, MMA_N), gl.float32, layout)


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVAL_COUNT: gl.constexpr) -> "Any":
    """Return COUNT initialized mbarriers, which the kernel must use.

    The compiler reuses the memory of an unused barrier, and the GPU writes the barrier back over that data when it
    switches between processes.
    """
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVAL_COUNT)
    return barriers


@gluon.jit
def allocate_smem_buffers(descriptor: "Any", COUNT: gl.constexpr) -> "Any":
    shape: gl.constexpr = descriptor.block_type.shape
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT, 1, 1, shape[2], shape[3]], descriptor.layout)


@gluon.jit
def reinterpret_smem_buffers(buffers: "Any", descriptor: "Any", COUNT: gl.constexpr) -> "Any":
    """Return `buffers` as COUNT smaller ones. The swizzled layout stores blocks of 64 rows or columns in sequence."""
    shape: gl.constexpr = descriptor.block_type.shape
    return reinterpret_smem(buffers, descriptor.dtype, [COUNT, 1, 1, shape[2], shape[3]], descriptor.layout)


@gluon.jit
def allocate_staging_buffers(DTYPE: gl.constexpr, COUNT: gl.constexpr) -> "Any":
    """Return COUNT buffers for one epilogue subtile each, which a warpgroup's stores use in rotation."""
    MMA_M: gl.constexpr = geometry.MMA_M
    SWIZZLE_BYTES: gl.constexpr = geometry.SWIZZLE_BYTES
    layout: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE_BYTES, DTYPE.primitive_bitwidth, 4)
    WIDTH: gl.constexpr = 8 * SWIZZLE_BYTES // DTYPE.primitive_bitwidth
    return gl.allocate_shared_memory(DTYPE, [COUNT, 1, 1, MMA_M, WIDTH], layout)


@gluon.jit
def store_to_staging_buffer(buffer: "Any", tile: "gl.tensor", BUFFER_COUNT: gl.constexpr) -> None:
    """Write `tile` to `buffer` for a TMA store, after the previous store from `buffer` has read it."""
    converted = tile.to(buffer.dtype)
    tma.store_wait(BUFFER_COUNT - 1)
    as_matrix(buffer, False).store(converted)
    fence_async_shared()

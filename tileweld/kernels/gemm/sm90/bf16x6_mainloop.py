"""The sm90 kernel's bf16x6 mainloop, and the recomputation of tiles whose scaled components overflowed.

The outer batch dimension of each descriptor indexes the operand's three components. Each K tile takes six stages.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tileweld.kernels.common.pipeline import make_accumulator, split_subtiles
from tileweld.kernels.gemm import bf16x6
from tileweld.kernels.gemm.bf16x6 import SelectedMatrix
from tileweld.kernels.gemm.scheduler import TileIndices, TileScheduler
from tileweld.kernels.gemm.sm90.constants import ConsumerTile, Sm90GemmConstants
from tileweld.kernels.gemm.sm90.mainloop import Pipeline, PipelineState, Sm90Mainloop, release_last_stage, run_mainloop
from tileweld.kernels.gemm.summation import is_finite
from tileweld.planning.arguments import ConstexprInt


class Float32Operands(NamedTuple):
    """The operands before the split, as tuples of Matrix."""

    a: Any
    b: Any


@gluon.jit
def _get_component_coords(batch_coords: "tuple", iteration: "gl.tensor") -> "tuple":
    """Each hexadecimal digit is the component for one of the six MMAs. The smallest product is the lowest digit."""
    MMA_COUNT: gl.constexpr = bf16x6.MMA_COUNT
    a_component = 0x001102 >> iteration % MMA_COUNT * 4 & 3
    b_component = 0x010120 >> iteration % MMA_COUNT * 4 & 3
    return (a_component, batch_coords[1]), (b_component, batch_coords[1])


@gluon.jit
def _run_bf16x6_mainloop(
    accs: "tuple",
    pipeline: "Pipeline",
    state: "PipelineState",
    k_tiles: "gl.tensor",
    FIRST_MMA_TILE: gl.constexpr,
    constants: "Sm90GemmConstants",
) -> "tuple":
    """Each K tile gets a new MMA accumulator, because tensor cores round toward zero and a long sum would drift."""
    MMA_COUNT: gl.constexpr = bf16x6.MMA_COUNT
    acc = accs[0]
    for _k_tile in range(k_tiles):
        zeros = make_accumulator(constants.mma_n, constants.mma_k)
        pending, state = run_mainloop((zeros,), pipeline, state, MMA_COUNT, FIRST_MMA_TILE, constants)
        acc += bf16x6.remove_scale(release_last_stage(pending, pipeline, state, constants)[0])
    return (acc,), state


@gluon.jit
def _make_indices(start: "gl.tensor", COUNT: gl.constexpr, layout: gl.constexpr) -> "gl.tensor":
    """Return start + arange(COUNT), as one register per thread plus constants.

    Otherwise the compiler hoists each element of the range out of the persistent loop, and spills them. In the layouts
    used here, only the low three bits of an index depend on the thread. The `mov` prevents reassociation.
    """
    offsets = gl.arange(0, COUNT, layout)
    first_index = start + (offsets & 7)
    if first_index.dtype == gl.int32:
        first_index = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [first_index], gl.int32, True, 1)
    return first_index + (offsets & ~7)


@gluon.jit
def _update_maxima(
    maxima: "gl.tensor", matrix: "SelectedMatrix", row: "gl.tensor", col: "gl.tensor", TRANSPOSED: gl.constexpr
) -> "gl.tensor":
    """Return each thread's largest finite magnitudes, including the square block of `matrix` at (row, col)."""
    SCAN_SIZE: gl.constexpr = maxima.shape[1]
    pointer, row_count, col_count, row_stride, col_stride = matrix
    if TRANSPOSED:
        row, col, row_count, col_count, row_stride, col_stride = col, row, col_count, row_count, col_stride, row_stride
    rows = _make_indices(row, SCAN_SIZE, gl.SliceLayout(1, maxima.type.layout))[:, None]
    cols = (col + gl.arange(0, SCAN_SIZE, gl.SliceLayout(0, maxima.type.layout)))[None, :]
    block = gl.load(pointer + (rows * row_stride + cols * col_stride), (rows < row_count) & (cols < col_count), 0.0)
    magnitudes = gl.max(gl.where(is_finite(block), gl.abs(block), 0.0).reshape(SCAN_SIZE // 8, 8, SCAN_SIZE), 0)
    return gl.maximum(maxima, gl.convert_layout(magnitudes, maxima.type.layout, assert_trivial=True))


@gluon.jit
def _may_overflow(
    operands: "Float32Operands",
    scheduler: "TileScheduler",
    tile: "ConsumerTile",
    split_index: "gl.tensor",
    constants: "Sm90GemmConstants",
) -> "gl.tensor":
    """Whether the tile's finite inputs are large enough for a scaled value or sum to overflow."""
    batch_index, row, col = tile.origin
    batch = (batch_index, scheduler.params.batch_sizes)
    SCAN_SIZE: gl.constexpr = constants.mma_m  # rows and columns per load; two loads cover `mma_n`
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    a_maxima = gl.full((8, SCAN_SIZE), 2.0**-16, gl.float32, layout)  # the magnitude that represents an infinity's sign
    b_maxima = a_maxima
    for k_segment in gl.static_range(len(operands.a)):
        k_start, k_stop = scheduler.get_k_range(scheduler.params, split_index, k_segment)
        a = bf16x6.select_matrix((operands.a[k_segment],), 0, batch)
        for k in range(k_start * constants.block_k, k_stop * constants.block_k, SCAN_SIZE):
            a_maxima = _update_maxima(a_maxima, a, row, k, constants.a_transposed)
        for half in range(2):
            if constants.num_b_operands == 1:
                b_index, first_col = tile.n_segment + k_segment, col + half * SCAN_SIZE
            else:
                b_index, first_col = half, col
            b = bf16x6.select_matrix(operands.b, b_index, batch)
            for k in range(k_start * constants.block_k, k_stop * constants.block_k, SCAN_SIZE):
                b_maxima = _update_maxima(b_maxima, b, k, first_col, constants.b_transposed)
    max_product = gl.max(gl.max(a_maxima, 1), 0) * gl.max(gl.max(b_maxima, 1), 0)
    return max_product >= 2.0**94 / constants.block_k  # a K tile sums `block_k` products, scaled by 2**32


@gluon.jit
def _recompute_accumulator(
    acc: "gl.tensor",
    operands: "Float32Operands",
    scheduler: "TileScheduler",
    tile: "ConsumerTile",
    split_index: "gl.tensor",
    constants: "Sm90GemmConstants",
) -> "gl.tensor":
    """Recompute half of the columns at a time, because the whole tile would spill registers."""
    batch_index, row, col = tile.origin
    HALF_N: gl.constexpr = constants.mma_n // 2
    layout: gl.constexpr = make_accumulator(HALF_N).type.layout
    rows = row + gl.arange(0, constants.mma_m, gl.SliceLayout(1, layout))
    halves = ()
    for half in gl.static_range(2):
        half_acc = gl.convert_layout(split_subtiles(acc, HALF_N)[half], layout, assert_trivial=True)
        b_index, first_col = (tile.n_segment, col + half * HALF_N) if constants.num_b_operands == 1 else (half, col)
        cols = _make_indices(first_col, HALF_N, gl.SliceLayout(0, layout))
        indices = TileIndices((batch_index, scheduler.params.batch_sizes), rows, cols)
        half_acc = bf16x6.recompute_tile(
            half_acc, operands.a, operands.b, b_index, indices, scheduler, split_index, constants.block_k
        )
        halves += (half_acc,)
    joined = gl.join(halves[0], halves[1]).permute(0, 2, 1).reshape(constants.mma_m, constants.mma_n)
    return gl.convert_layout(joined, acc.type.layout, assert_trivial=True)


@gluon.jit
def _recompute_if_overflowed(
    accs: "tuple",
    pipeline: "Pipeline",
    state: "PipelineState",
    operands: "Float32Operands",
    scheduler: "TileScheduler",
    tile: "ConsumerTile",
    split_index: "gl.tensor",
    constants: "Sm90GemmConstants",
) -> "tuple":
    acc = accs[0]
    if bf16x6.has_nonfinite(acc):
        if _may_overflow(operands, scheduler, tile, split_index, constants):
            acc = _recompute_accumulator(acc, operands, scheduler, tile, split_index, constants)
    return (acc,)


def make_bf16x6_mainloop(operands: Float32Operands) -> Sm90Mainloop:
    functions = _get_component_coords, _run_bf16x6_mainloop, _recompute_if_overflowed
    return Sm90Mainloop(operands, ConstexprInt(bf16x6.MMA_COUNT), *functions)

"""The generic GEMM kernel: L2 prefetch, norm statistics, mainloop and epilogue of one work item."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tileweld.kernels.common import tiles
from tileweld.kernels.common.tiles import Matrix, Vector
from tileweld.kernels.epilogue.device import load_row_invariants, run_epilogue, store_column_sums
from tileweld.kernels.epilogue.params import EpilogueParams
from tileweld.kernels.gemm.generic.mainloop import GenericGemmConstants, GenericMainloop
from tileweld.kernels.gemm.scheduler import TileIndices, TileScheduler
from tileweld.kernels.norm import rows as row_math
from tileweld.kernels.norm.rows import RowNorm


class NSegmentParams(NamedTuple):
    b: Any  # Matrix
    epilogue: EpilogueParams


@triton.jit
def _prefetch_to_l2(addresses: "tl.tensor") -> None:
    """A prefetch does not affect values, so it may precede the wait for the previous kernel."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, False, 1)


@triton.jit
def _prefetch_matrix(matrix: "Matrix | None", batch: "tuple", rows: "tl.tensor", cols: "tl.tensor") -> None:
    if matrix is not None:
        rows, cols = tl.minimum(rows, matrix.rows - 1), tl.minimum(cols, matrix.cols - 1)
        _prefetch_to_l2(tiles.get_addresses(matrix, batch, rows, cols))


@triton.jit
def _prefetch_vector(vector: "Vector | None", indices: "tl.tensor") -> None:
    if vector is not None:
        _prefetch_to_l2(vector.pointer + tl.minimum(indices, vector.size - 1) * vector.stride)


@triton.jit
def gemm_kernel(
    a: "Matrix",
    n_segments: "tuple",
    b_up: "Matrix | None",
    k_segments: "tuple",
    norm: "RowNorm | None",
    scheduler: "TileScheduler",
    mainloop: "GenericMainloop",
    constants: "GenericGemmConstants",
    wait_at_entry: "tl.tensor",
    USE_PDL: tl.constexpr,
) -> None:
    """One program computes one work item: it reads `block_m` rows of A and `block_n` columns of B, and stores a tile.

    Programs with adjacent indices share those loads through L2. With `norm`, each program normalizes its tiles of A
    after loading them, and first reads rows longer than `block_k` for their statistics. Every program repeats that
    work, so for long rows the autotuner prefers a separate norm launch, during which this kernel prefetches B.

    `k_segments` is empty unless there are several.
    """
    coords = scheduler.get_tile_coords(scheduler.params, tl.program_id(0))
    batch = (coords.batch_index, scheduler.params.batch_sizes)
    rows = coords.tile_m * constants.block_m + tl.arange(0, constants.block_m)
    cols = coords.tile_n * constants.block_n + tl.arange(0, constants.block_n)
    if constants.prefetch_line_count > 0:
        LINE: tl.constexpr = constants.line_size
        k_lines = tl.arange(0, constants.prefetch_line_count) * LINE
        if constants.is_b_row_major:
            b_rows = tl.arange(0, constants.prefetch_line_count * LINE)
            b_cols = coords.tile_n * constants.block_n + tl.arange(0, (constants.block_n + LINE - 1) // LINE) * LINE
        else:
            b_rows, b_cols = k_lines, cols
        # Requests for one cache line are serialized, so few programs prefetch the data that all of them read.
        if tl.program_id(0) < a.rows:
            _prefetch_matrix(a, batch, tl.program_id(0) + tl.arange(0, 1), k_lines)
            if constants.has_norm:
                _prefetch_vector(norm.weight, k_lines)
                _prefetch_vector(norm.bias, k_lines)
        if len(n_segments[0].epilogue.input_tiles) > 0:
            first_col = coords.tile_n * constants.block_n + tl.arange(0, 1)
            _prefetch_matrix(n_segments[0].epilogue.input_tiles[0], batch, rows, first_col)
        if coords.tile_m == 0:
            for index in tl.static_range(constants.num_n_segments):
                if coords.n_segment == index:
                    for vector_index in tl.static_range(len(n_segments[index].epilogue.row_vectors)):
                        _prefetch_vector(n_segments[index].epilogue.row_vectors[vector_index], cols)
                    _prefetch_matrix(n_segments[index].b, batch, b_rows, b_cols)
            _prefetch_matrix(b_up, batch, b_rows, b_cols)
    tiles.wait_for_dependencies(USE_PDL, wait_at_entry != 0)
    statistics = ()
    if constants.norm_block_k > 0:
        mean, m2 = row_math.stream_moments(a, rows, norm, constants.norm_block_k)
        rstd = row_math.compute_rstd(m2, a, norm)
        statistics = (mean, rstd)
        stores_statistics = (coords.tile_n == 0) & (coords.n_segment == 0) & (coords.batch_index == 0)
        row_math.store_statistics(norm, rows, rows < tl.where(stores_statistics, a.rows, 0), mean, rstd)
    for index in tl.static_range(constants.num_n_segments):
        if coords.n_segment == index:
            if not mainloop.loads_bias_late:
                row_invariants = load_row_invariants(n_segments[index].epilogue, cols)
            indices = TileIndices(batch, rows, cols)
            b_operands = (n_segments[index].b,) if b_up is None else (n_segments[index].b, b_up)
            accs = mainloop.run(
                a, b_operands, k_segments, norm, statistics, indices, scheduler, coords.split_index, mainloop, constants
            )
            if mainloop.loads_bias_late:
                row_invariants = load_row_invariants(n_segments[index].epilogue, cols)
            up_acc = None if b_up is None else accs[1]
            summands = run_epilogue(accs[0], up_acc, row_invariants, n_segments[index].epilogue, indices, coords.tile_n)
            store_column_sums(summands, n_segments[index].epilogue, coords.tile_m, cols)
    tiles.wait_at_exit(USE_PDL)

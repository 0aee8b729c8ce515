"""The forward kernel of LayerNorm and RMSNorm."""

import triton
import triton.language as tl

from tileweld.kernels.common import tiles
from tileweld.kernels.common.tiles import Matrix
from tileweld.kernels.norm.rows import (
    RowNorm,
    compute_rstd,
    load_affine,
    normalize_rows,
    normalize_tile,
    store_statistics,
    stream_moments,
)


@triton.jit
def norm_forward_kernel(
    input: "Matrix",
    norm: "RowNorm",
    out: "Matrix",
    residual: "Matrix | None",
    residual_sum: "Matrix | None",
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SINGLE_PASS: tl.constexpr,
    PRELOAD_AFFINE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program normalizes BLOCK_M rows. It reads them once if they fit BLOCK_N (SINGLE_PASS), and otherwise twice.

    A single pass can add `residual` first. It stores the sum to `residual_sum`, and normalizes the rounded sum.
    """
    tiles.wait_for_dependencies(USE_PDL)
    # Reverse order: a GEMM that wrote `input` left its last rows in L2, and one that reads `out` starts at the first.
    rows = (tl.num_programs(0) - 1 - tl.program_id(0)).to(input.rows.dtype) * BLOCK_M + tl.arange(0, BLOCK_M)
    if SINGLE_PASS:
        cols = tl.arange(0, BLOCK_N)
        x = tiles.load(input, (), rows, cols)
        affine = load_affine(norm, cols) if PRELOAD_AFFINE else None
        if residual is None:
            y = normalize_rows(x, input, norm, rows, cols, affine)
        else:
            x = (x + tiles.load(residual, (), rows, cols)).to(residual_sum.pointer.dtype.element_ty).to(tl.float32)
            tiles.store(residual_sum, (), rows, cols, x)
            y = normalize_rows(x, residual_sum, norm, rows, cols, affine)
        tiles.store(out, (), rows, cols, y)
    else:
        mean, m2 = stream_moments(input, rows, norm, BLOCK_N)
        rstd = compute_rstd(m2, input, norm)
        for start in range(0, input.cols, BLOCK_N):
            cols = start + tl.arange(0, BLOCK_N)
            x = tiles.load(input, (), rows, cols)
            tiles.store(out, (), rows, cols, normalize_tile(x, mean, rstd, load_affine(norm, cols)))
        store_statistics(norm, rows, rows < input.rows, mean, rstd)

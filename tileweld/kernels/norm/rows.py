"""Row statistics and normalization of loaded tiles, for the norm kernels and for GEMMs with a norm prologue."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tileweld.kernels.common import tiles
from tileweld.kernels.common.tiles import Matrix, make_vector
from tileweld.sizes import next_power_of_two


class RowNorm(NamedTuple):
    """(x - mean) * rstd * (weight + weight_offset) + bias.

    `mean` and `rstd` are float32 vectors with one element per row, which forward writes and backward reads.
    """

    weight: Any
    bias: Any
    eps: float
    mean: Tensor | None = None
    rstd: Tensor | None = None
    subtract_mean: bool = True  # false for RMSNorm
    weight_offset: float | None = None

    def to_kernel_argument(self) -> "RowNorm":
        """Return the norm as a kernel argument."""
        return self._replace(weight=make_vector(self.weight), bias=make_vector(self.bias))


def get_row_tiles(row_count: int, block_n: int, max_per_thread: int) -> Iterator[tuple[int, int]]:
    """Yield (block_m, num_warps) for tiles of `block_n` columns, with 8 to `max_per_thread` elements per thread.

    Eight elements are one 16-byte load. An input too small for that gets one warp.
    """
    max_block_m = next_power_of_two(row_count)
    for num_warps in (1, 2, 4, 8, 16):
        for per_thread in (8, 16, 32, 64):
            block_m = num_warps * 32 * per_thread // block_n
            if per_thread <= max_per_thread and 1 <= block_m <= max_block_m and (num_warps <= 8 or block_m <= 2):
                yield block_m, num_warps
    if max_block_m * block_n < 256:
        yield max_block_m, 1


@triton.jit
def compute_moments(
    x: "tl.tensor", bounds_mask: "tl.tensor", count: "tl.tensor", input: "Matrix", norm: "RowNorm"
) -> "tuple":
    """Return the mean and m2 (sum of squared deviations) of each row's `count` values. `x` is 0 out of bounds."""
    if norm.subtract_mean:
        mean = tl.div_rn(tl.sum(x, 1), count)
        deviation = tl.where(bounds_mask, x - mean[:, None], 0.0)
        if input.pointer.dtype.element_ty == tl.float32:
            # Rounding in the first sum would give a constant row a nonzero variance. Its deviations sum exactly.
            mean += tl.div_rn(tl.sum(deviation, 1), count)
            deviation = tl.where(bounds_mask, x - mean[:, None], 0.0)
        m2 = tl.sum(deviation * deviation, 1)
    else:
        m2 = tl.sum(x * x, 1)
        mean = tl.broadcast(tl.cast(0.0, tl.float32), m2)[0]
    return mean, m2


@triton.jit
def stream_moments(input: "Matrix", rows: "tl.tensor", norm: "RowNorm", BLOCK_N: tl.constexpr) -> "tuple":
    """Return the mean and m2 of rows of any length. Each tile is read once and merged by Chan's formula."""
    mean = tl.zeros(rows.shape, tl.float32)
    m2 = tl.zeros(rows.shape, tl.float32)
    for start in range(0, input.cols, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)
        count = tl.cast(tl.minimum(input.cols - start, BLOCK_N), tl.float32)
        x = tiles.load(input, (), rows, cols)
        tile_mean, tile_m2 = compute_moments(x, tiles.get_bounds_mask(input, rows, cols), count, input, norm)
        fraction = tl.div_rn(count, start + count)
        delta = tile_mean - mean
        mean += delta * fraction
        m2 += tile_m2 + delta * (start * fraction) * delta
    return mean, m2


@triton.jit
def compute_rstd(m2: "tl.tensor", input: "Matrix", norm: "RowNorm") -> "tl.tensor":
    if input.pointer.dtype.element_ty == tl.float32:  # approximate division and rsqrt are off by a few float32 ULPs
        rstd = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(m2, tl.cast(input.cols, tl.float32)) + norm.eps))
    else:
        rstd = tl.rsqrt(m2 / input.cols + norm.eps)
    return rstd


@triton.jit
def store_statistics(
    norm: "RowNorm", rows: "tl.tensor", store_mask: "tl.tensor", mean: "tl.tensor", rstd: "tl.tensor"
) -> None:
    if norm.mean is not None:
        tl.store(norm.mean + rows, mean, store_mask)
    if norm.rstd is not None:
        tl.store(norm.rstd + rows, rstd, store_mask)


@triton.jit
def load_affine(norm: "RowNorm", cols: "tl.tensor") -> "tuple":
    """Return (weight, bias) to broadcast over rows. Absent ones are 1 and -0, which the compiler folds away."""
    weight = 1.0
    bias = -0.0
    if norm.weight is not None:
        weight = tiles.load_vector(norm.weight, cols)[None, :]
        if norm.weight_offset is not None:
            weight += norm.weight_offset
    if norm.bias is not None:
        bias = tiles.load_vector(norm.bias, cols)[None, :]
    return weight, bias


@triton.jit
def normalize_rows(
    x: "tl.tensor",
    input: "Matrix",
    norm: "RowNorm",
    rows: "tl.tensor",
    cols: "tl.tensor",
    affine: "tuple | None" = None,
) -> "tl.tensor":
    """Normalize a tile of whole rows and store their statistics. The result is not zero out of bounds.

    Passing a preloaded `affine` hides the latency of its load, and costs registers.
    """
    bounds_mask = tiles.get_bounds_mask(input, rows, cols)
    mean, m2 = compute_moments(x, bounds_mask, tl.cast(input.cols, tl.float32), input, norm)
    rstd = compute_rstd(m2, input, norm)
    store_statistics(norm, rows, rows < input.rows, mean, rstd)
    return normalize_tile(x, mean, rstd, load_affine(norm, cols) if affine is None else affine)


@triton.jit
def normalize_tile(x: "tl.tensor", mean: "tl.tensor", rstd: "tl.tensor", affine: "tuple") -> "tl.tensor":
    weight, bias = affine
    return (x - mean[:, None]) * rstd[:, None] * weight + bias

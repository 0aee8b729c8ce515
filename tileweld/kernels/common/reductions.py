"""Reductions across programs: float32 partial sums and a second launch. No atomics, so results are deterministic."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from tileweld.kernels.common import tiles
from tileweld.kernels.common.tiles import Matrix, make_matrix
from tileweld.planning.arguments import DynamicInt
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import Plan
from tileweld.sizes import cdiv

type Reduction = tuple[Tensor, Tensor]  # a matrix, and the vector that receives its column sums

_MAX_REDUCTIONS_PER_LAUNCH = 6
_TILES = ((32, 64, 4), (128, 32, 4), (512, 16, 8))  # (block_m, block_n, num_warps)
_WIDE_TILE = (32, 256, 8)


@triton.jit
def column_sums_kernel(
    inputs: "tuple",
    outputs: "tuple",
    first_programs: "tuple",
    wait_at_entry: "tl.tensor",
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program reads all rows of BLOCK_N columns of one input, usually from L2, and stores their sums.

    Nsight Compute: Triton's sum across warps has 4-way bank conflicts, in eight instructions per input.
    """
    tiles.wait_for_dependencies(USE_PDL, wait_at_entry != 0)
    for index in tl.static_range(len(outputs)):
        if (first_programs[index] <= tl.program_id(0)) & (tl.program_id(0) < first_programs[index + 1]):
            cols = (tl.program_id(0) - first_programs[index]) * BLOCK_N + tl.arange(0, BLOCK_N)
            acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for first_row in range(0, inputs[index].rows, BLOCK_M):
                acc += tiles.load(inputs[index], (), first_row + tl.arange(0, BLOCK_M), cols)
            tiles.store_column_sums(outputs[index], 0, cols, acc)
    tiles.wait_at_exit(USE_PDL)


def get_group_count(tile_count: int, max_group_count: int) -> int:
    """Return how many programs share `tile_count` row tiles. For few tiles it is 1, which saves the second launch."""
    return 1 if tile_count <= 4 else cdiv(tile_count, cdiv(tile_count, max(max_group_count, 1)))


def can_sum_in_one_launch(view: Tensor) -> bool:
    """Return whether `view` is small enough for `plan_column_sums`, which is parallel over columns only."""
    return view.ndim == 2 and view.shape[0] <= 1024 and view.numel() <= 2**22


def plan_column_sums(plan: Plan, reductions: list[Reduction]) -> None:
    """Add one launch for `reductions`. The plan's previous such launch merges into it if nothing depends on that."""
    indices = [index for index, launch in enumerate(plan.launches) if launch.kernel is column_sums_kernel]
    _add_launch(plan, reductions)
    if indices:
        previous, *later = plan.launches[indices[-1] :]
        inputs, outputs = previous.arguments[:2]
        merged = [(input.pointer, out.pointer[0]) for input, out in zip(inputs, outputs, strict=True)] + reductions
        if len(merged) <= _MAX_REDUCTIONS_PER_LAUNCH and all(map(previous.is_independent_of, later)):
            plan.launches[indices[-1] :] = later[:-1]
            _add_launch(plan, merged)


def _add_launch(plan: Plan, reductions: list[Reduction]) -> None:
    inputs, outputs = zip(*reductions, strict=True)
    max_rows, max_cols = map(max, zip(*(input.shape for input in inputs), strict=True))
    block_m, block_n, num_warps = next((tile for tile in _TILES if max_rows <= tile[0]), _TILES[-1])
    if max_cols > 16384 or plan.device.interpreted:
        block_m, block_n, num_warps = _WIDE_TILE
    first_programs = tuple(map(DynamicInt, accumulate((cdiv(out.numel(), block_n) for out in outputs), initial=0)))
    plan.add_launch(
        column_sums_kernel,
        int(first_programs[-1]),
        tuple(map(make_matrix, inputs)),
        tuple(make_matrix(out[None]) for out in outputs),
        first_programs,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=num_warps,
        num_stages=1,
    )
    plan.declare_read_only(inputs)


@contextmanager
def allocate_partial_sums(
    plan: Plan, partial_count: int, outputs: Sequence[Tensor | None]
) -> Iterator[list[Matrix | None]]:
    """Yield a matrix of `partial_count` rows for each vector of `outputs`. On exit, plan the sum of its rows.

    If `partial_count` is 1, the matrix is the vector itself.
    """
    if partial_count <= 1:
        yield [None if out is None else make_matrix(out[None]) for out in outputs]
        return
    partials = [
        None if out is None else allocate_temporary((partial_count, out.numel()), torch.float32) for out in outputs
    ]
    yield list(map(make_matrix, partials))
    pairs = zip(partials, outputs, strict=True)
    if reductions := [(partial, out) for partial, out in pairs if partial is not None and out is not None]:
        plan_column_sums(plan, reductions)

"""The tile scheduler: partitions a GEMM into work items (split of K, batch, tile) and maps them to programs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tileweld.autotune.cost_model import HOST_US
from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.common.tiles import get_batch_sizes
from tileweld.kernels.epilogue import make_linear_epilogue
from tileweld.kernels.gemm.operand import Operand
from tileweld.kernels.gemm.problem import GemmProblem, NSegment
from tileweld.kernels.pointwise import PointwiseTask
from tileweld.planning.arguments import DynamicInt
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import Plan
from tileweld.sizes import cdiv, round_up

_GROUP_ROWS = 1024  # this many rows of A stay in L2 while all of B is read
_EPILOGUE_K_TILES = 4  # storing a partial accumulator takes about as long as this many mainloop iterations


class TileScheduler(NamedTuple):
    """The argument through which both kernels get their work. The jitted functions are compile-time constants.

    Another scheduler supplies functions with the signatures of those in this file. Its `params` may have more fields.
    """

    params: Any  # first, because Triton 3.6 can lose the constants of an inner tuple that no constant follows
    get_item_count: Any
    get_tile_coords: Any
    get_work_stride: Any
    get_k_range: Any


class SplitKParams(NamedTuple):
    batch_count: int  # per split
    long_item_count: int  # items before the short last split; 0 if all splits are equal
    short_k_tiles: int  # of each other item


class TileSchedulerParams(NamedTuple):
    batch_sizes: tuple[int, ...]  # with split-K, the number of splits is the first
    item_count: int
    tiles_m: int
    tiles_n: int
    group_m: int  # in tiles
    k_tiles: int  # per item
    segment_k_tiles: tuple[int, ...]  # per item, of each K segment; empty if there is one segment
    split_k: Any  # SplitKParams, or () without split-K
    segment_starts: tuple[int, ...]  # the first tile along N of each extra N segment


class TileCoords(NamedTuple):
    """One work item."""

    batch_index: Any  # flat, over `batch_sizes`
    tile_m: Any
    n_segment: Any
    tile_n: Any  # within the segment
    split_index: Any


class TileIndices(NamedTuple):
    """The output elements of one tile."""

    batch: Any  # (flat batch index, batch sizes)
    rows: Any
    cols: Any


@triton.jit
def get_item_count(params: "TileSchedulerParams") -> "tl.tensor":
    return params.item_count


@triton.jit
def get_tile_coords(params: "TileSchedulerParams", item: "tl.tensor") -> "TileCoords":
    """Return the coordinates of work item `item`. Tiles are in column-major order within groups of `group_m` rows."""
    batch_index = 0
    if len(params.batch_sizes) > 0:
        batch_index = item // (params.tiles_m * params.tiles_n)
        item = item % (params.tiles_m * params.tiles_n)
    group = item // (params.group_m * params.tiles_n)
    index_in_group = item % (params.group_m * params.tiles_n)
    group_size = tl.minimum(params.tiles_m - group * params.group_m, params.group_m)
    # Odd groups traverse N in reverse, so they start with the columns of B that are still in L2.
    tile_n = tl.where(group % 2 == 0, index_in_group // group_size, params.tiles_n - 1 - index_in_group // group_size)
    split_index = 0
    if len(params.split_k) > 0:
        split_index = batch_index // params.split_k.batch_count
    n_segment = 0
    segment_start = 0
    for index in tl.static_range(len(params.segment_starts)):
        is_past_start = tile_n >= params.segment_starts[index]
        n_segment = tl.where(is_past_start, index + 1, n_segment)
        segment_start = tl.where(is_past_start, params.segment_starts[index], segment_start)
    tile_m = group * params.group_m + index_in_group % group_size
    return TileCoords(batch_index, tile_m, n_segment, tile_n - segment_start, split_index)


@triton.jit
def get_work_stride(params: "TileSchedulerParams") -> "tuple":
    """Return the stride between this persistent program's items, and the K tiles of each.

    After `balance_split_k`, a program with a long item takes no other.
    """
    stride, k_tiles = tl.num_programs(0), params.k_tiles
    if len(params.split_k) > 0:
        has_long_item = tl.program_id(0) < params.split_k.long_item_count
        stride = tl.where(has_long_item, params.item_count, stride - params.split_k.long_item_count)
        k_tiles = tl.where(has_long_item, k_tiles, params.split_k.short_k_tiles)
    return stride, k_tiles


@triton.jit
def get_k_range(params: "TileSchedulerParams", split_index: "tl.tensor", K_SEGMENT: tl.constexpr) -> "tuple":
    """Return the half-open range of K tiles that split `split_index` accumulates from segment `K_SEGMENT`."""
    if len(params.segment_k_tiles) == 0:
        start, k_tiles = split_index * params.k_tiles, get_work_stride(params)[1]
    else:
        start, k_tiles = split_index * params.segment_k_tiles[K_SEGMENT], params.segment_k_tiles[K_SEGMENT]
    return start, start + k_tiles


KERNELS = get_item_count, get_tile_coords, get_work_stride, get_k_range


class TilePartition(NamedTuple):
    """The host's side of the scheduler. Fields mean what they do in TileSchedulerParams."""

    batch_count: int
    tiles_m: int
    tiles_n: int
    num_splits: int
    k_tiles: int
    segment_k_tiles: tuple[int, ...]
    group_m: int
    segment_starts: tuple[int, ...]
    is_redundant: bool  # split-K was requested but gave one split, so another configuration is equivalent
    short_k_tiles: int = 0  # of the last split, if it is shorter than the others

    @property
    def tile_count(self) -> int:
        return self.batch_count * self.tiles_m * self.tiles_n

    @property
    def item_count(self) -> int:
        return self.num_splits * self.tile_count

    def balance_split_k(self, device: DeviceProperties) -> "TilePartition":
        """Let the idle SMs of a persistent kernel compute the last K tiles of other work items, as in stream-K."""
        idle_sm_count, total_k_tiles = device.sm_count - self.item_count, self.num_splits * self.k_tiles
        if idle_sm_count <= 0:
            return self
        items_per_idle_sm = cdiv(self.tile_count, idle_sm_count)
        k_tiles = cdiv(items_per_idle_sm * (total_k_tiles + _EPILOGUE_K_TILES), self.num_splits * items_per_idle_sm + 1)
        if k_tiles + _EPILOGUE_K_TILES > 0.96 * self.k_tiles:
            return self
        short_k_tiles = total_k_tiles - self.num_splits * k_tiles
        num_splits = self.num_splits + 1
        return self._replace(num_splits=num_splits, k_tiles=k_tiles, short_k_tiles=short_k_tiles, is_redundant=False)

    def make_scheduler(self, problem: GemmProblem) -> TileScheduler:
        """Return the kernel argument for the `problem` that `plan_split_k` yields."""
        long_item_count = self.item_count - self.tile_count if self.short_k_tiles else 0
        split_k = map(DynamicInt, (self.batch_count, long_item_count, self.short_k_tiles or self.k_tiles))
        counts = map(DynamicInt, (self.item_count, self.tiles_m, self.tiles_n, self.group_m, self.k_tiles))
        params = TileSchedulerParams._make(
            (
                get_batch_sizes(problem.out),
                *counts,
                tuple(map(DynamicInt, self.segment_k_tiles)),
                SplitKParams(*split_k) if self.num_splits > 1 else (),
                tuple(map(DynamicInt, self.segment_starts)),
            )
        )
        return TileScheduler(params, *KERNELS)

    def get_workspace_bytes(self, problem: GemmProblem) -> int:
        return 0 if self.num_splits == 1 else 4 * self.num_splits * _count_output_elements(problem)

    def estimate_reduction_time(self, problem: GemmProblem, device: DeviceProperties) -> float:
        """Return the microseconds to store and reduce the partial accumulators of split-K."""
        if self.num_splits == 1:
            return 0
        memory_us = 5.7 * self.num_splits * _count_output_elements(problem) / device.bytes_per_us
        return HOST_US * len(problem.n_segments) + 1.7 + 0.041 * self.num_splits + memory_us

    @contextmanager
    def plan_split_k(self, plan: Plan, problem: GemmProblem) -> Iterator[GemmProblem]:
        """Yield the problem to launch.

        With split-K, it stores float32 partial accumulators, with the splits as its first batch dimension. A second
        launch adds them in a fixed order and applies the epilogue. Atomics would make the result nondeterministic.
        """
        if self.num_splits == 1:
            yield problem
            return
        partials = [NSegment(b, None, self._allocate_partials(out)) for b, _, out in problem.n_segments]
        split_problem = replace(
            problem,
            out=partials[0].out,
            extra_n_segments=tuple(partials[1:]),
            epilogue=make_linear_epilogue(),
        )
        yield split_problem.map_operands(self._broadcast_to_splits, self._broadcast_to_splits)
        for segment, partial, epilogue in zip(problem.n_segments, partials, problem.segment_epilogues, strict=True):
            plan.add_task(PointwiseTask(partial.out, segment.out, epilogue, reduces_splits=True))

    def _allocate_partials(self, out: Tensor) -> Tensor:
        *outer_shape, n = out.shape
        return allocate_temporary((self.num_splits, *outer_shape, round_up(n, 8)), torch.float32)[..., :n]

    def _broadcast_to_splits(self, operand: Operand) -> Operand:
        return operand.map_data(lambda data: data.expand(self.num_splits, *data.shape))


def _count_output_elements(problem: GemmProblem) -> int:
    return problem.sizes.batch_count * problem.sizes.m * problem.sizes.n


def partition_problem(
    problem: GemmProblem, device: DeviceProperties, block_m: int, block_n: int, block_k: int, split_k_waves: int
) -> TilePartition:
    """Split K until there are up to `split_k_waves` work items per SM. 0 disables split-K."""
    batch_count, tiles_m = problem.sizes.batch_count, cdiv(problem.sizes.m, block_m)
    block_n = problem.get_output_block_n(block_n)
    *segment_starts, tiles_n = accumulate(cdiv(segment.out.shape[-1], block_n) for segment in problem.n_segments)
    total_k_tiles = [cdiv(segment.k, block_k) for segment in problem.k_segments]
    max_splits = min(split_k_waves * device.sm_count // (batch_count * tiles_m * tiles_n), sum(total_k_tiles) // 2)
    max_splits = max(max_splits, 1) if problem.supports_split_k else 1
    segment_k_tiles = tuple(cdiv(k_tiles, max_splits) for k_tiles in total_k_tiles)
    num_splits = max(map(cdiv, total_k_tiles, segment_k_tiles))
    return TilePartition(
        batch_count,
        tiles_m,
        tiles_n,
        num_splits,
        k_tiles=sum(segment_k_tiles),
        segment_k_tiles=segment_k_tiles if problem.extra_k_segments else (),
        group_m=min(max(_GROUP_ROWS // block_m, 1), tiles_m),
        segment_starts=tuple(segment_starts),
        is_redundant=split_k_waves > 0 and num_splits == 1,
    )

"""The generic kernel's configurations: search space, cost model and launch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tileweld.autotune.cost_model import HOST_US, LAUNCH_US, smooth_max
from tileweld.hardware.occupancy import compute_occupancy
from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.common.tiles import make_matrix
from tileweld.kernels.common.tma import MMA_K_BYTES
from tileweld.kernels.epilogue import Kind
from tileweld.kernels.epilogue.params import allocate_epilogue_sums, make_epilogue_params
from tileweld.kernels.gemm.generic.kernel import NSegmentParams, gemm_kernel
from tileweld.kernels.gemm.generic.mainloop import (
    GenericGemmConstants,
    GenericMainloop,
    mma_ieee,
    mma_native,
    mma_tf32,
    run_mainloop,
)
from tileweld.kernels.gemm.problem import GemmProblem, KSegment
from tileweld.kernels.gemm.scheduler import TilePartition, partition_problem
from tileweld.planning.arguments import ConstexprInt
from tileweld.planning.plan import Plan
from tileweld.sizes import cdiv, next_power_of_two

KERNELS = gemm_kernel, run_mainloop, mma_native, mma_ieee, mma_tf32
SPLIT_K_WAVES = (0, 1, 2, 4)
MIN_BLOCK_SIZE = 16  # of `tl.dot`
_CACHE_LINE_BYTES = 128
# (block_m, block_n, bytes of block_k, num_warps, num_stages)
_SQUARE_TILES = (
    (128, 256, 128, 8, 3),
    (128, 128, 128, 8, 3),
    (128, 128, 128, 4, 3),
    (128, 128, 64, 4, 4),
    (128, 64, 128, 4, 4),
    (64, 128, 128, 4, 4),
    (64, 64, 128, 4, 4),
    (64, 64, 256, 4, 4),
    (64, 32, 256, 4, 4),
    (32, 32, 256, 4, 4),
)
# For an M or N that fits one tile, so that the other operand is read once:
# (block size of the other dimension, bytes of block_k, num_warps, num_stages)
_SKINNY_TILES = (
    *((16, 512, 2, 4), (32, 256, 4, 6), (32, 512, 4, 4)),
    *((64, 256, 4, 5), (64, 512, 4, 4), (128, 256, 4, 4)),
)
# For an M so small that latency dominates, with a slice of K per warp:
# (output columns, bytes of block_k, num_warps, num_stages)
_SLICED_TILES = (
    *((8, 512, 4, 4), (8, 2048, 4, 1), (8, 2048, 8, 4)),
    *((16, 512, 4, 4), (16, 1024, 8, 3), (16, 2048, 4, 1), (32, 512, 4, 4)),
)
# (block_m, block_n, num_warps)
_FLOAT32_TILES = ((128, 128, 8), (128, 64, 8), (64, 64, 4), (32, 64, 4), (32, 32, 4), (16, 32, 4))
# (output columns, block_k, num_warps, num_stages, num_k_slices)
_FLOAT32_SLICED_TILES = ((8, 256, 4, 3, 16), (16, 128, 4, 4, 8))


class GenericGemmConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    num_k_slices: int
    split_k_waves: int  # split K until there are this many programs per SM; 0 disables split-K

    @property
    def stored_name(self) -> str:
        return "generic"

    def partition(self, problem: GemmProblem, device: DeviceProperties) -> TilePartition:
        return partition_problem(problem, device, self.block_m, self.block_n, self.block_k, self.split_k_waves)

    def select_mainloop(self, problem: GemmProblem) -> GenericMainloop:
        if problem.is_full_float32:
            return GenericMainloop(run_mainloop, mma_ieee, is_compensated=True)
        return GenericMainloop(run_mainloop, mma_tf32 if problem.tf32 else mma_native)

    def get_workspace_bytes(self, problem: GemmProblem, device: DeviceProperties) -> int:
        return self.partition(problem, device).get_workspace_bytes(problem)

    def estimate_time(self, problem: GemmProblem, device: DeviceProperties) -> float:
        block_m, block_n, block_k, num_warps, num_stages, num_k_slices, _ = self
        partition, has_norm = self.partition(problem, device), problem.norm is not None
        tile_size, thread_count = block_m * block_n, num_warps * device.warp_size
        epilogue_input_count = problem.epilogue.count_tensors(Kind.TILE)
        registers = 48 + tile_size * num_k_slices / thread_count * (1 + problem.is_full_float32 + epilogue_input_count)
        if has_norm:
            registers += 1.3 * max(block_m * block_k / thread_count, 32)
        stage_bytes = (block_m + block_n) * block_k * problem.b.itemsize
        has_async_mma = device.arch in ("sm_90", "sm_100") and block_m >= 64
        smem_bytes = stage_bytes * (num_stages if has_async_mma else max(num_stages - 1, 1))
        blocks_per_sm = compute_occupancy(device, min(int(registers), 255), num_warps, smem_bytes).blocks_per_sm
        if not blocks_per_sm or partition.is_redundant:
            return math.inf
        k_tile_us = self._estimate_mma_time(problem, device, partition) + stage_bytes / 1.3e5
        if has_norm:
            k_tile_us += block_m * block_k / 5600
        k_tile_latency_us = 0.7 * k_tile_us + block_k / num_k_slices / 2800 + 1.1 / (num_stages + 0.32)
        epilogue_us = tile_size / 23000 * (1 + 2.2 * (problem.epilogue.activation is not None) + (registers > 255))
        prologue_us = 0.86 + 1.1 * has_norm * (1 + block_m * problem.sizes.k / thread_count / 67)
        kernel_us = smooth_max(
            problem.get_min_bytes() / device.bytes_per_us,
            cdiv(partition.item_count, device.sm_count) * (partition.k_tiles * k_tile_us + epilogue_us),
            cdiv(partition.item_count, device.sm_count * blocks_per_sm)
            * (partition.k_tiles * k_tile_latency_us + epilogue_us + prologue_us),
        )
        # Loads of B that are contiguous for less than a cache line are slow.
        contiguous_bytes = (block_k if problem.b.layout == "column" else block_n) * problem.b.itemsize
        slowdown = 1 + 0.12 * max(_CACHE_LINE_BYTES / contiguous_bytes - 1, 0) + 0.18 * (num_k_slices > 1)
        # Programs that fill much of an SM's shared memory cannot start while the previous kernel runs.
        programs_per_sm = min(partition.item_count / device.sm_count, blocks_per_sm)
        delay_us = 1.2 * smem_bytes * programs_per_sm / device.shared_memory_per_sm
        return LAUNCH_US + delay_us + kernel_us * slowdown + self.estimate_reduction_time(problem, device, partition)

    def _estimate_mma_time(self, problem: GemmProblem, device: DeviceProperties, partition: TilePartition) -> float:
        padded_tile_size = max(self.block_m, MIN_BLOCK_SIZE) * self.block_n
        slowdown = 3 if problem.is_full_float32 else 0.49
        if problem.is_full_float32 and self.num_k_slices > 1:
            padded_tile_size, slowdown = self.block_m * self.block_n, 12
        elif self.block_m < 64 and partition.tiles_m > 1:  # too few rows for a warpgroup MMA
            slowdown = 3
        return 2 * padded_tile_size * self.block_k / problem.get_flops_per_sm_us(device) * slowdown

    def estimate_reduction_time(
        self, problem: GemmProblem, device: DeviceProperties, partition: TilePartition
    ) -> float:
        """Return the microseconds of the additional launches for `a_row_sums` and split-K."""
        row_sums_us = 0 if problem.a_row_sums is None else HOST_US + 3.6 + problem.a.data.nbytes / device.bytes_per_us
        return row_sums_us + partition.estimate_reduction_time(problem, device)

    def _get_prefetch_line_count(self, problem: GemmProblem, device: DeviceProperties) -> int:
        batch_count, m, k, _ = problem.buckets
        if not device.is_hopper or self.split_k_waves or batch_count > 1 or m > 256:
            return 0
        max_line_count = 512
        if 3 * problem.b.data.nbytes > device.l2_bytes:  # the first loads would queue behind many prefetches
            max_line_count = 128 if "column" in problem.b.layout and m <= 64 else 0
        return min(next_power_of_two(k) * problem.b.data.itemsize // _CACHE_LINE_BYTES, max_line_count // self.block_n)

    def _get_maxnreg(self, has_statistics_pass: bool, splits_k_segments: bool) -> int | None:
        """Without `maxnreg`, ptxas may spill registers to raise occupancy."""
        is_sliced = self.num_k_slices > 1
        if is_sliced and self.num_warps == 8:
            return 128
        return 255 if splits_k_segments or (is_sliced and self.num_warps == 4 and has_statistics_pass) else None

    def _make_constants(self, problem: GemmProblem, device: DeviceProperties) -> GenericGemmConstants:
        k, line_count = next_power_of_two(problem.sizes.k), self._get_prefetch_line_count(problem, device)
        has_statistics_pass = problem.norm is not None and k > self.block_k
        return GenericGemmConstants(
            block_m=ConstexprInt(self.block_m),
            block_n=ConstexprInt(problem.get_output_block_n(self.block_n)),
            block_k=ConstexprInt(self.block_k),
            num_k_slices=ConstexprInt(self.num_k_slices),
            num_stages=ConstexprInt(self.num_stages),
            num_n_segments=ConstexprInt(len(problem.n_segments)),
            norm_block_k=ConstexprInt(min(k, self.num_warps * 1024 // self.block_m) if has_statistics_pass else 0),
            prefetch_line_count=ConstexprInt(line_count),
            line_size=ConstexprInt(_CACHE_LINE_BYTES // problem.b.data.itemsize),
            is_b_row_major=line_count > 0 and "row" in problem.b.layout,
            has_norm=problem.norm is not None,
            has_slice_per_thread=self.num_k_slices >= device.warp_size,
        )

    def add_launches(self, plan: Plan, problem: GemmProblem) -> None:
        partition, constants = self.partition(problem, plan.device), self._make_constants(problem, plan.device)
        is_split = partition.num_splits > 1
        problem.plan_a_row_sums(plan)
        with (
            partition.plan_split_k(plan, problem) as problem,
            allocate_epilogue_sums(plan, problem.epilogue, partition.tiles_m, partition.tiles_n) as partial_sums,
        ):
            k_segments = problem.k_segments if problem.extra_k_segments else ()
            plan.add_launch(
                gemm_kernel,
                partition.item_count,
                # The norm needs an unbatched A. A problem with a norm has no batch dimension but the splits.
                make_matrix(problem.a.data[0] if constants.has_norm and is_split else problem.a.data),
                tuple(
                    NSegmentParams(
                        make_matrix(b.data),
                        make_epilogue_params(epilogue, make_matrix(out), out.shape, problem.b.dtype, partial_sums),
                    )
                    for (b, _, out), epilogue in zip(problem.n_segments, problem.segment_epilogues, strict=True)
                ),
                None if problem.b_up is None else make_matrix(problem.b_up.data),
                tuple(KSegment(make_matrix(a.data), make_matrix(b.data)) for a, b in k_segments),
                None if problem.norm is None else problem.norm.to_kernel_argument(),
                partition.make_scheduler(problem),
                self.select_mainloop(problem),
                constants,
                num_warps=self.num_warps,
                num_stages=self.num_stages,
                maxnreg=self._get_maxnreg(constants.norm_block_k > 0, is_split and bool(k_segments)),
            )


def get_candidates(problem: GemmProblem, device: DeviceProperties) -> Iterator[GenericGemmConfig]:
    for config in dict.fromkeys(_get_unsliced_configs(problem, device)):
        yield from (config._replace(split_k_waves=waves) for waves in SPLIT_K_WAVES)
    yield from _get_sliced_configs(problem, device)


def _get_unsliced_configs(problem: GemmProblem, device: DeviceProperties) -> Iterator[GenericGemmConfig]:
    """Yield each tile shape, clamped to the problem's sizes and to the device's shared memory."""
    itemsize, min_block_n = problem.b.itemsize, MIN_BLOCK_SIZE * problem.num_b_operands
    _, m, k, n = problem.max_block_sizes
    m, k, n = max(m, MIN_BLOCK_SIZE), max(k, MIN_BLOCK_SIZE, MMA_K_BYTES // itemsize), max(n, min_block_n)
    shapes: list[tuple[int, ...]]
    if problem.is_full_float32:
        shapes = [(block_m, block_n, 64, num_warps, 4) for block_m, block_n, num_warps in _FLOAT32_TILES]
    else:
        shapes = list(_SQUARE_TILES)
        shapes += [(m, *shape) for shape in _SKINNY_TILES if m <= 64]
        shapes += [(block_m, n, *shape) for block_m, *shape in _SKINNY_TILES if n <= 32]
    for block_m, block_n, block_k_bytes, num_warps, num_stages in shapes:
        block_m, block_n = min(block_m, m), min(max(block_n, min_block_n), n)
        block_k = min(block_k_bytes // itemsize, k)
        num_warps = min(num_warps, max(block_m * block_n // 1024, 4))
        stage_bytes = (block_m + block_n) * block_k * itemsize
        max_stages = 2 if device.warp_size == 64 else max(device.shared_memory_per_block // stage_bytes, 2)
        yield GenericGemmConfig(block_m, block_n, block_k, num_warps, min(num_stages, max_stages), 1, 0)


def _get_sliced_configs(problem: GemmProblem, device: DeviceProperties) -> Iterator[GenericGemmConfig]:
    _, m, k, _ = problem.max_block_sizes
    if device.arch.startswith(("sm_", "interpreter")) and problem.b.itemsize <= 2 and m <= 32:
        for col_count, block_k_bytes, num_warps, num_stages in _SLICED_TILES:
            block_n, block_k = col_count * problem.num_b_operands, block_k_bytes // problem.b.itemsize
            if block_k <= k:
                yield GenericGemmConfig(m, block_n, block_k, num_warps, num_stages, num_warps, 0)
    if problem.is_full_float32 and m <= 8 and k >= 128 and not problem.is_k_major:
        for col_count, block_k, num_warps, num_stages, num_k_slices in _FLOAT32_SLICED_TILES:
            block_n = col_count * problem.num_b_operands
            yield GenericGemmConfig(m, block_n, block_k, num_warps, num_stages, num_k_slices, 0)

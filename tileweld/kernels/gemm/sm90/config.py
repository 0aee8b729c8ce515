"""The sm90 kernel's configurations: search space, cost model and launch. Only a launch imports Gluon."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweld.autotune.cost_model import HOST_US, LAUNCH_US, smooth_max
from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.common import tma
from tileweld.kernels.common.reductions import allocate_partial_sums
from tileweld.kernels.common.tma import MMA_M
from tileweld.kernels.epilogue import Kind
from tileweld.kernels.epilogue.params import allocate_epilogue_sums
from tileweld.kernels.gemm.problem import GemmProblem, NSegment
from tileweld.kernels.gemm.scheduler import TilePartition, partition_problem
from tileweld.kernels.gemm.sm90.epilogue_params import (
    estimate_epilogue_cost,
    get_input_stages,
    get_store_vector_size,
    get_subtile_n,
    make_sm90_epilogue_params,
    supports_epilogue,
)
from tileweld.planning.arguments import ConstexprInt
from tileweld.planning.layouts import classify_layout
from tileweld.planning.plan import Plan
from tileweld.sizes import cdiv

SOURCE = tma.read_sources(
    *(f"gemm/sm90/{name}.py" for name in ("kernel", "mainloop", "epilogue", "bf16x6_mainloop", "constants"))
)
SPLIT_K_WAVES = (0, 1, 2, 3)
_MAX_STAGES = 12
_MIN_K_TILE_US = 0.28
# (block_m, block_n, pingpong). For most problems, one of them gives nearly an integer number of waves.
_TILES = (
    *((64, 64, True), (64, 128, True), (128, 128, True), (192, 128, True), (128, 192, True), (64, 256, True)),
    *((128, 64, False), (64, 192, False), (128, 128, False), (192, 128, False)),
    *((128, 256, False), (256, 128, False), (320, 128, False), (128, 320, False)),
)
_SPLIT_K_TILES = ((192, 128, True), (128, 128, False), (128, 256, False), (256, 128, False))
_MIN_FLOPS = 2**30  # below this, encoding the descriptors costs more host time than the kernel saves
_LARGE_K = 2048
# Programmatic dependent launch saves 1 to 2 us, but scatters the programs over the SMs. Adjacent programs then share
# fewer loads from L2, which makes a large GEMM up to 48% slower.
_MAX_PDL_FLOPS, _MAX_PDL_FLOPS_FOR_LARGE_K = 2.5e10, 1e10


class MainloopBuilder:
    """The host's side of the kernel's `mainloop` argument. A subclass selects other arithmetic."""

    stages_per_k_tile = 1

    def get_compute_dtype(self, problem: GemmProblem) -> torch.dtype:
        return problem.b.dtype

    def get_tma_view(self, data: Tensor) -> Tensor:
        return data

    def make_argument(self, batch_shape: Sequence[int]) -> Any:
        from tileweld.kernels.gemm.sm90.mainloop import NATIVE_MAINLOOP

        return NATIVE_MAINLOOP


class Sm90GemmConfig(NamedTuple):
    block_m: int
    block_n: int
    pingpong: bool  # the two consumers alternate between tiles; otherwise they cooperate on each
    split_k_waves: int  # split K until there are this many work items per SM; 0 disables split-K

    @property
    def stored_name(self) -> str:
        return "sm90"

    @property
    def _consumers_per_tile(self) -> int:
        return 1 if self.pingpong else 2

    @property
    def _has_register_pressure(self) -> bool:
        """Whether a consumer's accumulators leave too few registers for an epilogue with many operands."""
        return self.block_m * self.block_n > 128 * 128 * self._consumers_per_tile

    def _swaps_ab(self, problem: GemmProblem) -> bool:
        """Gluon needs a power of two for the MMA's N, so another `block_n` must consist of MMA tiles along M.

        The swap also speeds up column sums, since a column then lies within four threads of one warp.
        """
        is_faster = problem.epilogue.count_tensors(Kind.COLUMN_SUM) > 0 and self == (128, 128, True, 0)
        return self.block_n.bit_count() > 1 or (is_faster and problem.sizes.k <= _LARGE_K and _can_swap_ab(problem))

    def _get_staging_buffer_count(self, problem: GemmProblem) -> int:
        """An epilogue that has time to wait for each store leaves the second buffer's memory to the pipeline."""
        output_tiles = problem.epilogue.get_tensors(Kind.OUTPUT_TILE).values()
        output_bytes = sum(view.itemsize for view in (problem.out, *output_tiles))
        min_k = max(320 * output_bytes, 1024 * (problem.epilogue.activation is not None))
        would_spill = len(output_tiles) > 1 and self._has_register_pressure  # results wait in registers
        return 1 if self.pingpong and problem.sizes.k >= min_k and not would_spill else 2

    def _get_row_vector_size(self, problem: GemmProblem) -> int:
        return 256 if self._swaps_ab(problem) else self.block_n  # a power of two, for up to three MMA tiles

    def get_num_stages(self, problem: GemmProblem, device: DeviceProperties) -> int:
        count = problem.epilogue.count_tensors
        buffer_count = self._get_staging_buffer_count(problem) + get_input_stages(problem) * count(Kind.TILE)
        row_vector_bytes = 4 * self._get_row_vector_size(problem) * max(count(Kind.ROW_VECTOR), 1)
        reduction_bytes = 1024 * (count(Kind.ROW_SUM) > 0)  # for sums across warps
        # For two consumers, and the barriers
        reserved_bytes = 2 * (buffer_count * tma.BOX_BYTES + row_vector_bytes + reduction_bytes) + 1024
        stage_bytes = (self.block_m * problem.a.itemsize + self.block_n * problem.b.itemsize) * get_block_k(problem)
        return min((device.shared_memory_per_block - reserved_bytes) // stage_bytes, _MAX_STAGES)

    def partition(self, problem: GemmProblem, device: DeviceProperties) -> TilePartition:
        waves = self.split_k_waves
        partition = partition_problem(problem, device, self.block_m, self.block_n, get_block_k(problem), waves)
        if waves == 0 and partition.item_count <= device.sm_count and problem.sizes.m > problem.sizes.n:
            return partition._replace(group_m=min(partition.group_m, 2))  # adjacent SMs then share the larger operand
        can_balance = waves == 1 and problem.supports_split_k and not problem.extra_k_segments
        return partition.balance_split_k(device) if can_balance else partition

    def get_workspace_bytes(self, problem: GemmProblem, device: DeviceProperties) -> int:
        return self.partition(problem, device).get_workspace_bytes(problem)

    def can_run(self, problem: GemmProblem) -> bool:
        count = problem.epilogue.count_tensors
        has_column_sums = count(Kind.COLUMN_SUM) > 0
        is_heavy = count(Kind.ROW_SUM, Kind.COLUMN_SUM) > 0 or count(Kind.TILE) > 1
        epilogue_spills = is_heavy and self._has_register_pressure
        row_sums_spill = problem.a_row_sums is not None and self.block_m > 192
        # A consumer finds its row of the partial column sums from its own row count, so both must have the same.
        is_uneven = not self._swaps_ab(problem) and self.block_m // MMA_M % self._consumers_per_tile > 0
        return not (epilogue_spills or row_sums_spill or (is_uneven and has_column_sums))

    def estimate_time(self, problem: GemmProblem, device: DeviceProperties, stages_per_k_tile: int = 1) -> float:
        partition, num_stages = self.partition(problem, device), self.get_num_stages(problem, device)
        if num_stages < 3 or partition.is_redundant:
            return math.inf
        mma_us = 2 * self.block_m * self.block_n * get_block_k(problem) / problem.get_flops_per_sm_us(device)
        # Operand traffic costs power, and the GPU runs at its power limit. With few stages, MMAs wait for loads.
        a_traffic, b_traffic = (5 if tma.is_sector_misaligned(view) else 1 for view in (problem.a.data, problem.b.data))
        stage_us = mma_us * (1.2 + 13 * (b_traffic / self.block_m + a_traffic / self.block_n))
        mainloop_us = partition.k_tiles * stages_per_k_tile * max(stage_us, 1 / (num_stages - 1), _MIN_K_TILE_US)
        output_count = self.block_m * problem.get_output_block_n(self.block_n)
        epilogue_us = output_count / 1.1e4 * estimate_epilogue_cost(problem) / self._consumers_per_tile
        item_count = device.sm_count if partition.short_k_tiles else partition.item_count
        wave_count = cdiv(item_count, device.sm_count)
        if self.pingpong:  # an epilogue overlaps the other consumer's mainloop
            kernel_us = wave_count * max(mainloop_us, (mainloop_us + epilogue_us) / 2) + epilogue_us
        else:
            kernel_us = wave_count * (mainloop_us + epilogue_us)
        # SMs that are idle in the last wave leave their power to the others.
        kernel_us *= 1 - 0.25 * (1 - item_count / (wave_count * device.sm_count))
        fixed_us = 4 + (0 if problem.a_row_sums is None else HOST_US + LAUNCH_US)
        memory_us = problem.get_min_bytes() / device.bytes_per_us
        return fixed_us + smooth_max(memory_us, kernel_us) + partition.estimate_reduction_time(problem, device)

    def _make_constants(
        self, problem: GemmProblem, device: DeviceProperties, a_view: Tensor, b_view: Tensor, split: GemmProblem
    ) -> Iterator[Any]:
        """Yield each consumer's constants. `a_view` and `b_view` are what the first descriptors describe.

        `split` is the problem that the launch computes, which with split-K has other outputs and no epilogue.
        """
        from tileweld.kernels.gemm.sm90.constants import Sm90GemmConstants

        swap_ab, subtile_n = self._swaps_ab(problem), get_subtile_n(split)
        tile_m, mma_n = (self.block_n, self.block_m) if swap_ab else (self.block_m, self.block_n)
        mma_tiles, subtiles_per_mma_tile = tile_m // MMA_M, problem.get_output_block_n(mma_n) // subtile_n
        first_count = cdiv(mma_tiles, self._consumers_per_tile)
        for count in (first_count, first_count if self.pingpong else mma_tiles - first_count):
            yield Sm90GemmConstants(
                consumer_mma_tiles=ConstexprInt(count),
                subtiles_m=ConstexprInt(subtiles_per_mma_tile if swap_ab else count),
                subtiles_n=ConstexprInt(count if swap_ab else subtiles_per_mma_tile),
                mma_tiles=ConstexprInt(mma_tiles),
                mma_m=ConstexprInt(MMA_M),
                mma_n=ConstexprInt(mma_n),
                mma_k=ConstexprInt(tma.MMA_K_BYTES // problem.b.itemsize),
                block_k=ConstexprInt(get_block_k(problem)),
                num_b_operands=ConstexprInt(problem.num_b_operands),
                num_stages=ConstexprInt(self.get_num_stages(problem, device)),
                num_staging_buffers=ConstexprInt(self._get_staging_buffer_count(problem)),
                input_stages=ConstexprInt(get_input_stages(split)),
                row_vector_size=ConstexprInt(self._get_row_vector_size(problem)),
                store_vector_size=ConstexprInt(get_store_vector_size(split)),
                subtile_n=ConstexprInt(subtile_n),
                consumer_registers=ConstexprInt(_get_consumer_registers(problem, first_count * mma_n)),
                pingpong=self.pingpong,
                swap_ab=swap_ab,
                a_transposed=classify_layout(a_view) == "column",
                b_transposed=classify_layout(b_view) == "column",
                a_batch_mask=_get_batch_mask(a_view),
                b_batch_mask=_get_batch_mask(b_view),
            )

    def add_launches(self, plan: Plan, problem: GemmProblem, mainloop: MainloopBuilder | None = None) -> None:
        from tileweld.kernels.gemm.sm90.kernel import gemm_sm90_kernel

        mainloop = mainloop or MainloopBuilder()
        partition, swap_ab = self.partition(problem, plan.device), self._swaps_ab(problem)
        # Each consumer stores partial column sums for its rows of a tile, and partial row sums for each subtile.
        column_sum_count = partition.tiles_m * (1 if swap_ab else self._consumers_per_tile)
        row_sum_count = partition.tiles_n * problem.get_output_block_n(self.block_n) // get_subtile_n(problem)
        max_pdl_flops = _MAX_PDL_FLOPS_FOR_LARGE_K if problem.sizes.k > _LARGE_K else _MAX_PDL_FLOPS
        with (
            partition.plan_split_k(plan, problem) as split,
            allocate_epilogue_sums(plan, split.epilogue, column_sum_count, row_sum_count) as partial_sums,
            allocate_partial_sums(plan, partition.num_splits * partition.tiles_n, [split.a_row_sums]) as (a_row_sums,),
        ):
            a_views, b_views = (
                [mainloop.get_tma_view(operand.data.mT if swap_ab else operand.data) for operand in operands]
                for operands in (split.a_operands, split.b_operands)
            )
            if swap_ab:
                a_views, b_views = b_views, a_views
            constants, second_constants = self._make_constants(problem, plan.device, a_views[0], b_views[0], split)
            b_box = get_block_k(problem), problem.get_output_block_n(constants.mma_n)
            plan.add_launch(
                gemm_sm90_kernel,
                min(partition.item_count, plan.device.sm_count),
                tuple(tma.make_descriptor(view, MMA_M, get_block_k(problem)) for view in a_views),
                tuple(tma.make_descriptor(view, *b_box) for view in b_views),
                mainloop.make_argument(split.out.shape[:-2]),
                make_sm90_epilogue_params(split, mainloop.get_compute_dtype(problem), partial_sums),
                a_row_sums,
                partition.make_scheduler(split),
                constants,
                second_constants,
                num_warps=4,
                launch_pdl=problem.get_flops() * mainloop.stages_per_k_tile < max_pdl_flops,
            )


def get_block_k(problem: GemmProblem) -> int:
    return tma.get_swizzle_width(problem.b.itemsize)


def _get_consumer_registers(problem: GemmProblem, accumulator_cols: int) -> int:
    """Return 240 if 232 registers would spill. The other warps then have 24, which is too few for `a_row_sums`."""
    has_two_input_tiles = problem.epilogue.count_tensors(Kind.TILE) > 1
    would_spill = accumulator_cols > 256 or (accumulator_cols == 256 and has_two_input_tiles)
    return 240 if would_spill and problem.a_row_sums is None else 232


def _get_batch_mask(view: Tensor) -> ConstexprInt:
    return ConstexprInt(sum(is_batched << dim for dim, is_batched in enumerate(tma.get_batched_dims(view))))


def _can_swap_ab(problem: GemmProblem) -> bool:
    has_one_b_per_k_segment = len(problem.b_operands) == len(problem.a_operands)
    return has_one_b_per_k_segment and problem.a_row_sums is None and problem.out.itemsize == 2


def needs_separate_launches(n_segments: Sequence[NSegment], device: DeviceProperties) -> bool:
    """Whether each segment should be a GEMM of its own, because the kernel stores several outputs only by TMA."""
    return device.is_hopper and len(n_segments) > 1 and not all(tma.can_store(segment.out) for segment in n_segments)


def can_implement(problem: GemmProblem, device: DeviceProperties, stages_per_k_tile: int = 1) -> bool:
    a, b = problem.a, problem.b
    return (
        device.is_hopper
        and (b.itemsize == 2 or (b.itemsize == 1 and problem.is_k_major))  # the MMA transposes only 16-bit operands
        and problem.norm is None
        and problem.out.ndim <= 4
        and 2 * stages_per_k_tile * math.prod(problem.buckets) >= _MIN_FLOPS
        and max(problem.buckets) < 2**30
        and a.is_aligned
        and b.is_aligned
        and all(tma.is_tma_compatible(operand.data, (a.layout,)) for operand in problem.a_operands)
        and all(tma.is_tma_compatible(operand.data, (b.layout,)) for operand in problem.b_operands)
        and (problem.a_row_sums is None or a.layout == "column")
        and supports_epilogue(problem)
    )


def get_candidates(problem: GemmProblem, device: DeviceProperties) -> Iterator[Sm90GemmConfig]:
    if not can_implement(problem, device):
        return
    for tile in _TILES:
        block_n, can_split = tile[1], problem.out.ndim < 4 and tile in _SPLIT_K_TILES
        if (block_n.bit_count() == 1 or _can_swap_ab(problem)) and problem.get_output_block_n(block_n) >= 64:
            configs = (Sm90GemmConfig(*tile, waves) for waves in (SPLIT_K_WAVES if can_split else (0,)))
            yield from (config for config in configs if config.can_run(problem))

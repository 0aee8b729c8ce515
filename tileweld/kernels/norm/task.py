"""Search spaces, cost models and launches of the norm kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweld.autotune.cost_model import HOST_US, LAUNCH_US, estimate_column_sum_time, estimate_streaming_time
from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.common.reductions import allocate_partial_sums, get_group_count
from tileweld.kernels.common.tiles import make_coaligned_matrices
from tileweld.kernels.epilogue import make_linear_epilogue
from tileweld.kernels.norm.backward import NormBackwardGrid, norm_backward_kernel, norm_row_sums_kernel
from tileweld.kernels.norm.forward import norm_forward_kernel
from tileweld.kernels.norm.rows import RowNorm, get_row_tiles
from tileweld.kernels.pointwise import plan_pointwise
from tileweld.planning.arguments import DynamicInt
from tileweld.planning.layouts import allocate_temporary, classify_layout
from tileweld.planning.plan import Plan
from tileweld.planning.task import Task
from tileweld.sizes import cdiv, get_width_bucket, next_power_of_two

# The widest rows that one program holds in registers.
MAX_FORWARD_BLOCK_N = 16384
MAX_BACKWARD_BLOCK_N = 8192
_STRIP_BLOCK_N = 16


def _get_overfetch_bytes(input: Tensor, block_m: int) -> float:
    """Return the extra traffic of a transposed `input`, whose tiles use only part of each 64-byte fetch."""
    return max(64 / (block_m * input.itemsize) - 1, 0) * input.nbytes * ("column" in classify_layout(input))


class NormForwardConfig(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int


@dataclass(frozen=True, eq=False)
class NormForwardTask(Task):
    """Normalizes `input`, or `input + residual`, which it then also writes to `residual_sum`."""

    stored_name = "NormForward"
    input: Tensor
    norm: RowNorm
    out: Tensor
    residual: Tensor | None = None
    residual_sum: Tensor | None = None
    output_names = ("out", "mean", "rstd", "residual_sum")
    quick_trial_count = 4

    def get_kernels(self) -> tuple[Any, ...]:
        return (norm_forward_kernel,)

    def get_buckets(self) -> tuple[int, ...]:
        return next_power_of_two(self.input.shape[0]), get_width_bucket(self.input.shape[1])

    def get_candidates(self, device: DeviceProperties) -> Iterator[NormForwardConfig]:
        m, n = map(next_power_of_two, self.input.shape)
        if n <= MAX_FORWARD_BLOCK_N:
            for block_m, num_warps in get_row_tiles(m, n, 64):
                yield NormForwardConfig(block_m, n, num_warps)
        else:
            for block_n, num_warps in ((4096, 8), (8192, 8), (16384, 16)):
                yield NormForwardConfig(1, block_n, num_warps)

    def estimate_time(self, device: DeviceProperties, config: NormForwardConfig) -> float:
        m, n = self.input.shape
        return estimate_streaming_time(
            device,
            traffic_bytes=self.get_min_bytes() + _get_overfetch_bytes(self.input, config.block_m),
            program_count=cdiv(m, config.block_m),
            num_warps=config.num_warps,
            tile_size=config.block_m * config.block_n,
            tiles_per_program=1 if n <= config.block_n else 2 * cdiv(n, config.block_n),
            instructions_per_element=11,
            registers_per_element=1,
            round_trips=0.61,
        )

    def add_launches(self, plan: Plan, config: NormForwardConfig) -> None:
        m, n = self.input.shape
        input, residual, residual_sum = self.input, self.residual, self.residual_sum
        if residual_sum is not None and n > config.block_n:
            plan_pointwise(plan, input, residual_sum, make_linear_epilogue(residual=residual))
            input, residual, residual_sum = residual_sum, None, None
        input_matrix, *other_matrices = make_coaligned_matrices(input, self.out, residual, residual_sum)
        plan.add_launch(
            norm_forward_kernel,
            cdiv(m, config.block_m),
            input_matrix,
            self.norm.to_kernel_argument(),
            *other_matrices,
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            SINGLE_PASS=n <= config.block_n,
            # Few rows are latency-bound, so the parameters load together with the tile where registers allow.
            PRELOAD_AFFINE=m <= 1024 and config.block_n <= 512 * config.num_warps,
            num_warps=config.num_warps,
            num_stages=1,
        )


class NormBackwardConfig(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    programs_per_sm: int  # of a persistent kernel; 0 for one program per tile
    maxnreg: int | None


@dataclass(frozen=True, eq=False)
class NormBackwardTask(Task):
    """Computes the gradients that are not None.

    `grad_residual` is added to `grad_input`. `normalized` receives forward's output, recomputed in the same pass.
    """

    stored_name = "NormBackward"
    grad_output: Tensor
    input: Tensor
    norm: RowNorm
    grad_input: Tensor | None
    grad_weight: Tensor | None
    grad_bias: Tensor | None
    grad_residual: Tensor | None = None
    normalized: Tensor | None = None
    output_names = ("grad_input", "grad_weight", "grad_bias", "normalized")

    @property
    def _num_parameter_grads(self) -> int:
        return (self.grad_weight is not None) + (self.grad_bias is not None)

    def get_kernels(self) -> tuple[Any, ...]:
        return (norm_backward_kernel,)

    def get_buckets(self) -> tuple[int, ...]:
        return next_power_of_two(self.input.shape[0]), get_width_bucket(self.input.shape[1])

    def get_candidates(self, device: DeviceProperties) -> Iterator[NormBackwardConfig]:
        m, n = map(next_power_of_two, self.input.shape)
        block_n = n if n <= MAX_BACKWARD_BLOCK_N else 1024
        stage_counts = (1, 3) if m <= 1024 or block_n >= 4096 else (3,)
        registers_per_element = 2.5 + self._num_parameter_grads + (self.normalized is not None)
        for block_m, num_warps in get_row_tiles(m, block_n, 32):
            if not self._num_parameter_grads or m <= 1024:
                yield NormBackwardConfig(block_m, block_n, num_warps, 1, 0, None)
            if not self._num_parameter_grads:
                continue
            register_demand = 24 + block_m * block_n / (num_warps * 32) * registers_per_element
            for programs_per_sm in (1, 2, 4, 8):
                budget = device.registers_per_sm // (programs_per_sm * num_warps * device.warp_size) // 8 * 8
                matches_demand = register_demand * 0.8 <= budget <= register_demand * 3
                if matches_demand or (programs_per_sm * num_warps <= 8 and m <= 1024):
                    # The limit keeps all programs resident, so that there is no second wave.
                    needs_limit = budget < min(register_demand * 1.5, 255) and device.arch.startswith("sm_")
                    maxnreg = budget if needs_limit else None
                    for num_stages in stage_counts:
                        yield NormBackwardConfig(block_m, block_n, num_warps, num_stages, programs_per_sm, maxnreg)

    def _get_strip_block_m(self, config: NormBackwardConfig) -> int:
        """Return the tile height of the extra programs that reduce dweight and dbias, or 0 if there are none."""
        if config.programs_per_sm or not self._num_parameter_grads:
            return 0
        return min(max(next_power_of_two(self.input.shape[0]), 16), 32 * config.num_warps)

    def _get_grid(self, device: DeviceProperties, config: NormBackwardConfig) -> NormBackwardGrid:
        m, n = self.input.shape
        num_m_tiles, num_n_tiles = cdiv(m, config.block_m), cdiv(n, config.block_n)
        max_groups = config.programs_per_sm * device.sm_count // num_n_tiles
        num_groups = get_group_count(num_m_tiles, max_groups) if config.programs_per_sm else num_m_tiles
        return NormBackwardGrid(num_m_tiles, num_n_tiles, num_groups)

    def estimate_time(self, device: DeviceProperties, config: NormBackwardConfig) -> float:
        m, n = self.input.shape
        grid, strip_block_m = self._get_grid(device, config), self._get_strip_block_m(config)
        partial_rows = grid.num_groups * self._num_parameter_grads if grid.num_groups > 1 and not strip_block_m else 0
        if strip_block_m:
            reduction_us = 0.5 * cdiv(m, strip_block_m) + 2 * self.input.nbytes / device.bytes_per_us
        else:
            column_sum_us = estimate_column_sum_time(config.block_m, config.block_n, config.num_warps)
            reduction_us = self._num_parameter_grads * column_sum_us + (HOST_US + LAUNCH_US) * (partial_rows > 0)
        tile_size = config.block_m * config.block_n
        per_thread = max(tile_size / (config.num_warps * device.warp_size), 1)
        register_demand = 24 + per_thread * (4.7 + self._num_parameter_grads)
        registers = min(register_demand, config.maxnreg or 255)
        loaded_views = (view for view in (self.grad_output, self.input, self.grad_residual) if view is not None)
        stage_bytes = tile_size * sum(view.itemsize for view in loaded_views)
        extra_bytes = _get_overfetch_bytes(self.input, config.block_m) + 7.4 * partial_rows * n
        return reduction_us + estimate_streaming_time(
            device,
            traffic_bytes=self.get_min_bytes() + extra_bytes,
            program_count=grid.num_groups * grid.num_n_tiles,
            num_warps=config.num_warps,
            tile_size=tile_size,
            tiles_per_program=cdiv(grid.num_m_tiles, grid.num_groups),
            num_stages=config.num_stages,
            shared_memory_bytes=(config.num_stages - 1) * stage_bytes + 4 * config.block_n * (config.block_m > 1),
            instructions_per_element=8,
            registers_per_element=(registers - 24) / per_thread,
            round_trips=1.5 + 0.15 * (register_demand - registers),  # spills
        )

    def add_launches(self, plan: Plan, config: NormBackwardConfig) -> None:
        m, n = self.input.shape
        grid, strip_block_m = self._get_grid(plan.device, config), self._get_strip_block_m(config)
        grad_output, input, *other_matrices = make_coaligned_matrices(
            self.grad_output, self.input, self.grad_residual, self.grad_input, self.normalized
        )
        inputs = grad_output, input, self.norm.to_kernel_argument()
        row_sums = None
        if n > config.block_n and self.grad_input is not None:
            row_sums = allocate_temporary((m, 2), torch.float32)
            plan.add_launch(norm_row_sums_kernel, m, *inputs, row_sums, BLOCK_N=4096, num_warps=8, num_stages=1)
        num_strips, partial_rows = (cdiv(n, _STRIP_BLOCK_N), 1) if strip_block_m else (0, grid.num_groups)
        with allocate_partial_sums(plan, partial_rows, [self.grad_weight, self.grad_bias]) as partials:
            plan.add_launch(
                norm_backward_kernel,
                grid.num_groups * grid.num_n_tiles + num_strips,
                *inputs,
                row_sums,
                *other_matrices,
                *partials,
                NormBackwardGrid(*map(DynamicInt, grid)),
                BLOCK_M=config.block_m,
                BLOCK_N=config.block_n,
                NUM_STAGES=config.num_stages,
                SINGLE_PASS=n <= config.block_n,
                STRIP_BLOCK_M=strip_block_m,
                STRIP_BLOCK_N=_STRIP_BLOCK_N,
                num_warps=config.num_warps,
                num_stages=1,
                maxnreg=config.maxnreg,
            )

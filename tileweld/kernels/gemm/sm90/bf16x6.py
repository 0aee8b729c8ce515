"""bf16x6 on the sm90 kernel: a pointwise launch splits each operand into bfloat16 components, which TMA then loads."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tileweld.autotune.cost_model import HOST_US, LAUNCH_US
from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.common import tma
from tileweld.kernels.common.activations import Activation
from tileweld.kernels.common.tiles import make_matrix
from tileweld.kernels.common.views import allocate_aligned
from tileweld.kernels.epilogue import Epilogue, EpilogueOp, Kind
from tileweld.kernels.gemm import bf16x6
from tileweld.kernels.gemm.operand import Operand
from tileweld.kernels.gemm.problem import GemmProblem
from tileweld.kernels.gemm.sm90 import config as sm90
from tileweld.kernels.gemm.summation import is_finite
from tileweld.kernels.pointwise import PointwiseTask
from tileweld.planning.layouts import get_distinct_bytes, get_flat_storage
from tileweld.planning.plan import Plan
from tileweld.sizes import round_up


@triton.jit
def apply_split(value: "tl.tensor", activation: "Activation") -> "tuple":
    """Return the (high, middle, low) components of `value`.

    A non-finite value goes into the low component, which is multiplied only by the other operand's high component.
    That has the operand's sign and is zero only if the operand is, so NaN and infinities propagate as in float32.
    """
    finite_mask = is_finite(value)
    high, middle, low = bf16x6.split_float32(tl.where(finite_mask, value, bf16x6.get_signs(value) * 2.0**-16))
    return high.to(tl.float32), middle.to(tl.float32), tl.where(finite_mask, low.to(tl.float32), value)


SPLIT = EpilogueOp("bf16x6_split", apply_split, {"middle": Kind.OUTPUT_TILE, "low": Kind.OUTPUT_TILE})


@dataclass(frozen=True)
class Bf16x6MainloopBuilder(sm90.MainloopBuilder):
    """For a problem whose operands are the high components of those of `float32_problem`."""

    float32_problem: GemmProblem
    stages_per_k_tile = bf16x6.MMA_COUNT

    def get_compute_dtype(self, problem: GemmProblem) -> torch.dtype:
        return torch.float32

    def get_tma_view(self, data: Tensor) -> Tensor:
        """Return all three components, which fill the storage of `data`, as its outer batch dimension."""
        data, component_stride = tma.with_two_batch_dims(data), get_flat_storage(data).numel() // 3
        return data.as_strided((3, *data.shape[1:]), (component_stride, *data.stride()[1:]))

    def make_argument(self, batch_shape: Sequence[int]) -> Any:
        from tileweld.kernels.gemm.sm90.bf16x6_mainloop import Float32Operands, make_bf16x6_mainloop

        a_matrices, b_matrices = (
            tuple(make_matrix(operand.data.expand(*batch_shape, -1, -1)) for operand in operands)
            for operands in (self.float32_problem.a_operands, self.float32_problem.b_operands)
        )
        return make_bf16x6_mainloop(Float32Operands(a_matrices, b_matrices))


class Sm90Bf16x6Config(NamedTuple):
    split_k_waves: int

    @property
    def stored_name(self) -> str:
        return "sm90_bf16x6"

    @property
    def _gemm_config(self) -> sm90.Sm90GemmConfig:
        """The only tile that leaves registers for a second accumulator."""
        return sm90.Sm90GemmConfig(128, 128, pingpong=False, split_k_waves=self.split_k_waves)

    def estimate_time(self, problem: GemmProblem, device: DeviceProperties) -> float:
        launch_count = len(problem.a_operands) + len(problem.b_operands)
        split_bytes = 2.5 * sum(get_distinct_bytes(view) for view in problem.get_inputs())
        split_us = launch_count * (HOST_US + LAUNCH_US) + split_bytes / device.bytes_per_us
        return split_us + self._gemm_config.estimate_time(_to_bfloat16_problem(problem), device, bf16x6.MMA_COUNT)

    def get_workspace_bytes(self, problem: GemmProblem, device: DeviceProperties) -> int:
        operand_bytes = sum(get_distinct_bytes(operand.data) for operand in (*problem.a_operands, *problem.b_operands))
        return 3 * operand_bytes // 2 + self._gemm_config.get_workspace_bytes(_to_bfloat16_problem(problem), device)

    def add_launches(self, plan: Plan, problem: GemmProblem) -> None:
        problem.plan_a_row_sums(plan)
        bfloat16_problem = _to_bfloat16_problem(problem, functools.partial(_plan_components, plan))
        self._gemm_config.add_launches(plan, bfloat16_problem, Bf16x6MainloopBuilder(problem))


def _allocate_components(data: Tensor) -> Tensor:
    return allocate_aligned((3, *data.shape[:-1], round_up(data.shape[-1], 8)), torch.bfloat16)


def _plan_components(plan: Plan, data: Tensor) -> Tensor:
    def make_components() -> Tensor:
        components = _allocate_components(data)
        plan.add_task(PointwiseTask(data, components[0], Epilogue(SPLIT, middle=components[1], low=components[2])))
        return components

    return plan.get_shared_copy(data, "bf16x6", make_components)


def _to_bfloat16_problem(
    problem: GemmProblem, get_components: Callable[[Tensor], Tensor] = _allocate_components
) -> GemmProblem:
    """Return `problem` with each operand replaced by its high component, in the layout of `a` or of `b`."""

    def get_high_component(operand: Operand, is_column_major: bool) -> Operand:
        data = operand.data.mT if is_column_major else operand.data
        distinct = data[:1] if data.ndim > 2 and data.stride(0) == 0 else data
        high = get_components(distinct)[0, ..., : data.shape[-1]].expand(data.shape)
        return Operand(high.mT if is_column_major else high, torch.bfloat16)

    return replace(problem, a_row_sums=None).map_operands(
        functools.partial(get_high_component, is_column_major="column" in problem.a.layout),
        functools.partial(get_high_component, is_column_major="column" in problem.b.layout),
    )


def get_candidates(problem: GemmProblem, device: DeviceProperties) -> Iterator[Sm90Bf16x6Config]:
    is_supported = problem.is_full_float32 and problem.out.ndim <= 3 and not problem.merges_batches
    if is_supported and sm90.can_implement(_to_bfloat16_problem(problem), device, bf16x6.MMA_COUNT):
        yield from map(Sm90Bf16x6Config, sm90.SPLIT_K_WAVES)

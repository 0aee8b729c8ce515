"""The search space, cost model and launches of the back-to-back GEMM kernels."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from tileweld.autotune.cost_model import LAUNCH_US, smooth_max
from tileweld.hardware.occupancy import compute_occupancy
from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.common import tma
from tileweld.kernels.common.activations import get_activation
from tileweld.kernels.common.reductions import allocate_partial_sums
from tileweld.kernels.common.tiles import Vector, make_matrix, make_vector
from tileweld.kernels.fused_mlp import generic_kernels
from tileweld.kernels.fused_mlp.problem import FusedMlpBackwardProblem, FusedMlpForwardProblem, FusedMlpProblem
from tileweld.planning.arguments import ConstexprInt, DynamicInt
from tileweld.planning.layouts import classify_layout, get_view_key
from tileweld.planning.plan import Plan
from tileweld.sizes import cdiv, next_power_of_two

_SM90_SOURCE = tma.read_sources("fused_mlp/sm90_kernel.py", "fused_mlp/sm90_mainloop.py")
_SM90_BLOCK_M = 128  # two consumer warpgroups of 64 rows
_SM90_BLOCK_HIDDEN = 64
_SM90_MAX_STAGES = 6


class GenericBackToBackConfig(NamedTuple):
    block_m: int
    block_hidden: int
    num_warps: int
    num_stages: int


class Sm90BackToBackConfig(NamedTuple):
    num_input_stages: int  # the rest of shared memory goes to the weight pipeline


type BackToBackConfig = GenericBackToBackConfig | Sm90BackToBackConfig


class _BackToBackTask(FusedMlpProblem):
    """The part that forward and backward share."""

    is_backward: ClassVar[bool]
    generic_kernel: ClassVar[Any]
    sm90_max_width: ClassVar[int]  # the largest `block_k` and `block_n` that fit the sm90 kernel's registers

    @abstractmethod
    def _get_residual_or_grad(self) -> Tensor | None:
        """Return the [m, n] matrix, if any, that the sm90 kernel loads in the same pipeline as the input."""

    def get_kernels(self) -> tuple[Any, ...]:
        return self.generic_kernel, _SM90_SOURCE, get_activation(self.activation).function

    def is_portable(self, config: BackToBackConfig) -> bool:
        return isinstance(config, GenericBackToBackConfig)

    def get_candidates(self, device: DeviceProperties) -> Iterator[BackToBackConfig]:
        if device.is_hopper and self._can_use_sm90():
            yield from (Sm90BackToBackConfig(1), Sm90BackToBackConfig(2))
        for block_m, num_warps in ((64, 4), (128, 8)):
            for block_hidden in (32, 64, 128):
                for num_stages in (2, 3):
                    yield GenericBackToBackConfig(block_m, block_hidden, num_warps, num_stages)

    def estimate_time(self, device: DeviceProperties, config: BackToBackConfig) -> float:
        if isinstance(config, Sm90BackToBackConfig):
            return self._estimate_sm90_time(device, config)
        return self._estimate_generic_time(device, config)

    def _can_use_sm90(self) -> bool:
        weights = [weight for weight in (self.weight1, self.weight2) if weight is not None]
        activations = [
            view for view in self.get_views().values() if view.ndim == 2 and all(view is not w for w in weights)
        ]
        return (
            max(self._get_block_widths(64)) <= self.sm90_max_width
            and all(tma.is_tma_compatible(view, ("row",)) and view.dtype == self.weight1.dtype for view in activations)
            and all(map(tma.is_tma_compatible, weights))
            and all(tma.can_store(view) for view in self.get_outputs() if view.ndim == 2)
            and self.get_buckets()[0] < 2**30  # row indices are 32-bit
        )

    def _get_block_widths(self, min_width: int) -> tuple[int, int]:
        """Return (block_k, block_n), which cover whole rows. Without a second layer, block_n is 0."""
        block_n = 0 if self.weight2 is None else max(next_power_of_two(self.n), min_width)
        return max(next_power_of_two(self.k), min_width), block_n

    def _get_sm90_weight_stages(self, device: DeviceProperties, config: Sm90BackToBackConfig) -> int:
        (block_k, block_n), itemsize = self._get_block_widths(64), self.weight1.itemsize
        input_stage_width = block_k + (0 if self._get_residual_or_grad() is None else block_n)
        input_stage_bytes = _SM90_BLOCK_M * input_stage_width * itemsize
        reserved_bytes = config.num_input_stages * input_stage_bytes + 4 * tma.BOX_BYTES  # and the staging buffers
        reserved_bytes += 1024 * (5 if self.is_backward else 1)  # barriers, and backward's column sum reduction
        # Without a second layer, backward streams tiles of `grad_output` in place of `weight2`.
        second_operand_size = block_n or (_SM90_BLOCK_M if self.is_backward else 0)
        weight_stage_bytes = _SM90_BLOCK_HIDDEN * (block_k + second_operand_size) * itemsize
        return min((device.shared_memory_per_block - reserved_bytes) // weight_stage_bytes, _SM90_MAX_STAGES)

    def _estimate_sm90_time(self, device: DeviceProperties, config: Sm90BackToBackConfig) -> float:
        if self._get_sm90_weight_stages(device, config) < 2:
            return math.inf
        tile_count = cdiv(self.m, _SM90_BLOCK_M)
        mma_us = 0.78 * self.get_flops() / tile_count / device.matmul_flops_per_sm_us
        activation_us = 0 if self.weight2 is None else self.hidden_size / 140
        norm_backward_us = self._get_block_widths(64)[0] / 13 if self.is_backward else 0
        tile_us = mma_us + 1.2 + 1.9 / config.num_input_stages + (activation_us + norm_backward_us)
        memory_us = self.get_min_bytes() / device.bytes_per_us
        return 9 + smooth_max(memory_us, cdiv(tile_count, device.sm_count) * tile_us)

    def _estimate_generic_time(self, device: DeviceProperties, config: GenericBackToBackConfig) -> float:
        block_m, block_hidden, num_warps, num_stages = config
        block_k, block_n = self._get_block_widths(16)
        shared_bytes = self.weight1.itemsize * (num_stages * block_hidden + block_m) * (block_k + block_n)
        if self.is_backward:  # the norm's backward needs two copies of the input rows
            registers_per_row, registers_per_hidden = 2.6 * block_k, 0.5
            shared_bytes += 4 * block_m * block_hidden  # the preactivation's gradient passes through shared memory
        else:
            registers_per_row, registers_per_hidden = 0.5 * block_n + 0.98 * block_k, 0.6
        tile_registers = block_m * (registers_per_row + registers_per_hidden * block_hidden)
        registers = int(40 + tile_registers / (num_warps * device.warp_size))
        blocks_per_sm = compute_occupancy(device, registers, num_warps, shared_bytes).blocks_per_sm
        if not blocks_per_sm:
            return math.inf
        program_count, iterations = cdiv(self.m, block_m), cdiv(self.hidden_size, block_hidden)
        mma_us = self.get_flops() / program_count / device.matmul_flops_per_sm_us * (0.4 + 8.2 / block_hidden)
        program_us = registers_per_row / 13 + iterations * (0.28 + 0.45 / (num_stages - 1)) + mma_us * 8 / num_warps
        if any(weight is not None and max(weight.stride()) % 2 for weight in (self.weight1, self.weight2)):
            program_us *= 4  # with an odd stride, weight loads are scalar and not pipelined
        memory_us = self.get_min_bytes() / device.bytes_per_us
        wave_count = cdiv(program_count, device.sm_count * blocks_per_sm)
        return LAUNCH_US + smooth_max(memory_us, cdiv(program_count, device.sm_count) * mma_us, wave_count * program_us)

    def _get_sm90_program_count(self, device: DeviceProperties) -> int:
        return min(cdiv(self.m, _SM90_BLOCK_M), device.sm_count)

    def _add_generic_launch(self, plan: Plan, config: GenericBackToBackConfig, *arguments: Any) -> None:
        block_sizes = map(ConstexprInt, (config.block_m, config.block_hidden, *self._get_block_widths(16)))
        plan.add_launch(
            self.generic_kernel,
            cdiv(self.m, config.block_m),
            make_matrix(self.input),
            None if self.norm is None else self.norm.to_kernel_argument(),
            make_matrix(self.weight1),
            make_vector(self.bias1),
            make_matrix(self.weight2),
            *arguments,
            get_activation(self.activation, self.weight1.dtype),
            generic_kernels.BackToBackConstants(*block_sizes, has_norm=self.norm is not None),
            num_warps=config.num_warps,
            num_stages=config.num_stages,
        )

    def _add_sm90_launch(
        self, plan: Plan, config: Sm90BackToBackConfig, streamed_grad: Tensor | None, **consumer_arguments: Any
    ) -> None:
        from tileweld.kernels.fused_mlp import sm90_kernel, sm90_mainloop  # Gluon is imported only where it is used

        block_k, block_n = self._get_block_widths(64)
        weight_stages = self._get_sm90_weight_stages(plan.device, config)
        sizes = map(ConstexprInt, (block_k, block_n, weight_stages, config.num_input_stages))
        transposed = (view is not None and classify_layout(view) == "column" for view in (self.weight1, self.weight2))
        norm = self.norm and self.norm._replace(
            weight=_make_constexpr_vector(self.norm.weight), bias=_make_constexpr_vector(self.norm.bias)
        )
        plan.add_launch(
            sm90_kernel.back_to_back_sm90_kernel,
            self._get_sm90_program_count(plan.device),
            sm90_kernel.LoadDescriptors(
                input=tma.make_descriptor(self.input, 64, block_k),
                residual_or_grad=tma.make_descriptor(self._get_residual_or_grad(), 64, block_n),
                weight1=tma.make_descriptor(self.weight1, block_k, _SM90_BLOCK_HIDDEN),
                weight2=tma.make_descriptor(self.weight2, _SM90_BLOCK_HIDDEN, block_n),
                grad_output=tma.make_descriptor(streamed_grad, 64, _SM90_BLOCK_HIDDEN),
            ),
            sm90_mainloop.ConsumerArguments(
                input=make_matrix(self.input)._replace(cols=ConstexprInt(self.k)),
                norm=norm,
                bias1=make_vector(self.bias1),
                **consumer_arguments,
            ),
            sm90_kernel.LoopBounds(DynamicInt(cdiv(self.m, _SM90_BLOCK_M)), DynamicInt(self.hidden_size)),
            get_activation(self.activation, self.weight1.dtype),
            sm90_mainloop.compute_backward_tile if self.is_backward else sm90_mainloop.compute_forward_tile,
            sm90_mainloop.Sm90BackToBackConstants(*sizes, self.norm is not None, *transposed),
            num_warps=4,
        )


def _make_constexpr_vector(view: Tensor | None) -> Vector | None:
    """Make the size a constant, so that the compiler drops most masks: a third of the work outside the mainloop."""
    return None if view is None else make_vector(view)._replace(size=ConstexprInt(len(view)))


def _make_store_descriptors(**outputs: Tensor | None) -> dict[str, Any]:
    return {name: tma.make_descriptor(view, 64, 64) for name, view in outputs.items()}


class BackToBackForward(_BackToBackTask, FusedMlpForwardProblem):
    stored_name = "BackToBackForward"
    is_backward = False
    generic_kernel = generic_kernels.back_to_back_forward_kernel
    sm90_max_width = 256

    @property
    def _has_residual_in_smem(self) -> bool:
        """Wider rows leave no shared memory for a residual, and the norm overwrites the input's buffer."""
        return self.residual is not None and max(self._get_block_widths(64)) <= 128

    def _get_residual_or_grad(self) -> Tensor | None:
        is_separate = self._has_residual_in_smem and get_view_key(self.residual) != get_view_key(self.input)
        return self.residual if is_separate else None

    def _can_use_sm90(self) -> bool:
        return super()._can_use_sm90() and (self.weight2 is not None or self.residual is None)

    def add_launches(self, plan: Plan, config: BackToBackConfig) -> None:
        if isinstance(config, GenericBackToBackConfig):
            matrices = map(make_matrix, (self.residual, self.out, self.preactivation))
            self._add_generic_launch(plan, config, make_vector(self.bias2), *matrices)
            return
        self._add_sm90_launch(
            plan,
            config,
            streamed_grad=None,
            bias2=_make_constexpr_vector(self.bias2),
            residual=None if self._has_residual_in_smem else make_matrix(self.residual),
            **_make_store_descriptors(out=self.out, preactivation=self.preactivation),
            adds_residual_or_grad=self._has_residual_in_smem,
        )


class BackToBackBackward(_BackToBackTask, FusedMlpBackwardProblem):
    stored_name = "BackToBackBackward"
    is_backward = True
    generic_kernel = generic_kernels.back_to_back_backward_kernel
    sm90_max_width = 128

    def _get_residual_or_grad(self) -> Tensor | None:
        return None if self.weight2 is None else self.grad_output

    def _can_use_sm90(self) -> bool:
        can_add_residual_grad = self.residual_grad is None or self.residual_grad is self._get_residual_or_grad()
        return super()._can_use_sm90() and can_add_residual_grad

    def add_launches(self, plan: Plan, config: BackToBackConfig) -> None:
        outputs = {
            "out": self.input_grad,
            "normalized": self.normalized,
            "preactivation_grad": self.preactivation_grad,
            "hidden": self.hidden,
        }
        if isinstance(config, GenericBackToBackConfig):
            partial_count = cdiv(self.m, config.block_m)
        else:
            partial_count = 2 * self._get_sm90_program_count(plan.device)  # one for each consumer
        norm_grads = [self.norm_weight_grad, self.norm_bias_grad]
        with allocate_partial_sums(plan, partial_count, norm_grads) as (norm_weight_sums, norm_bias_sums):
            if isinstance(config, GenericBackToBackConfig):
                matrices = map(make_matrix, (self.grad_output, self.residual_grad, *outputs.values()))
                self._add_generic_launch(plan, config, *matrices, norm_weight_sums, norm_bias_sums)
            else:
                self._add_sm90_launch(
                    plan,
                    config,
                    streamed_grad=self.grad_output if self.weight2 is None else None,
                    **_make_store_descriptors(**outputs),
                    norm_weight_sums=norm_weight_sums,
                    norm_bias_sums=norm_bias_sums,
                    adds_residual_or_grad=self.residual_grad is not None,
                )

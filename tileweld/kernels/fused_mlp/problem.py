"""The operands of a fused MLP, independent of the strategy that computes it."""

from collections.abc import Callable
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from tileweld.kernels.gemm.problem import NSegment
from tileweld.kernels.limits import supports_back_to_back
from tileweld.kernels.norm import RowNorm
from tileweld.planning.task import Task
from tileweld.sizes import get_width_bucket, next_power_of_two


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedMlpProblem(Task):
    """`activation(norm(input) @ weight1 + bias1)`, optionally multiplied by `weight2`."""

    input: Tensor  # [m, k]
    norm: RowNorm | None
    weight1: Tensor  # [k, hidden], in the compute dtype
    bias1: Tensor | None
    activation: str | None
    weight2: Tensor | None  # [hidden, n]
    tf32: bool

    @property
    def m(self) -> int:
        return self.input.shape[0]

    @property
    def k(self) -> int:
        return len(self.weight1)

    @property
    def hidden_size(self) -> int:
        return self.weight1.shape[1]

    @property
    def n(self) -> int:
        """The output features of the second layer; 0 without one."""
        return 0 if self.weight2 is None else self.weight2.shape[1]

    def get_buckets(self) -> tuple[int, ...]:
        widths = (self.k, self.hidden_size, *(() if self.weight2 is None else (self.n,)))
        return next_power_of_two(self.m), *map(get_width_bucket, widths)

    def get_compute_dtype(self) -> torch.dtype:
        return self.weight1.dtype

    def get_flops(self) -> float:
        return 2 * self.m * self.hidden_size * (self.k + self.n)

    def can_use_single_kernel(self) -> bool:
        """Return whether the back-to-back kernels apply. A single GEMM without a norm has nothing to fuse."""
        has_fusion = self.norm is not None or self.weight2 is not None
        return has_fusion and supports_back_to_back(self.weight1.dtype, self.k, self.n)

    def to_task[TaskType: FusedMlpProblem](self, task_class: type[TaskType]) -> TaskType:
        """Return the same problem as an instance of `task_class`."""
        return task_class(**{field.name: getattr(self, field.name) for field in fields(self)})


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedMlpForwardProblem(FusedMlpProblem):
    bias2: Tensor | None = None
    residual: Tensor | None = None
    out: Tensor
    preactivation: Tensor | None = None  # the activation's input, saved for backward
    extra_n_segments: tuple[NSegment, ...] = ()  # other layers with the same input as `weight1`
    weight_up: Tensor | None = None  # makes the MLP gated: `norm(input) @ weight_up` multiplies the activation
    up_out: Tensor | None = None  # that GEMM's result, saved for backward
    output_names = ("out", "preactivation", "up_out", "mean", "rstd")

    def get_flops(self) -> float:
        extra_weights = [*(segment.b for segment in self.extra_n_segments), self.weight_up]
        return super().get_flops() + sum(2 * self.m * weight.numel() for weight in extra_weights if weight is not None)


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedMlpBackwardProblem(FusedMlpProblem):
    """The gradients of the input and the norm's parameters, and the operands of the weight gradient GEMMs."""

    grad_output: Tensor  # without `weight2`, the gradient of the preactivation
    residual_grad: Tensor | None = None  # added to `input_grad`
    input_grad: Tensor | None
    norm_weight_grad: Tensor | None
    norm_bias_grad: Tensor | None
    normalized: Tensor | None  # the norm's output, recomputed
    preactivation_grad: Tensor | None = None
    hidden: Tensor | None = None  # the activation's output, recomputed
    output_names = ("input_grad", "norm_weight_grad", "norm_bias_grad", "normalized", "preactivation_grad", "hidden")

    @property
    def layer1_input(self) -> Tensor:
        return self.input if self.normalized is None else self.normalized

    def get_flops(self) -> float:
        recomputed_flops = 0 if self.weight2 is None else 2 * self.m * self.k * self.hidden_size
        return super().get_flops() + recomputed_flops

    def initialize_scratch(self, get_tensor: Callable[[Tensor], Tensor]) -> None:
        """Make the saved statistics match the input, because one strategy reads them and another recomputes them."""
        norm = self.norm
        if norm is not None and norm.rstd is not None:
            variance, mean = torch.var_mean(get_tensor(self.input).float(), 1, correction=0)
            get_tensor(norm.rstd).copy_((variance + (0 if norm.subtract_mean else mean**2) + norm.eps).rsqrt())
            if norm.mean is not None:
                get_tensor(norm.mean).copy_(mean)

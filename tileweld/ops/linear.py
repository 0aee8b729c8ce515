"""A linear layer with a norm before it and an activation and a residual after it, and the base of such operators."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tileweld import kernels, reference
from tileweld.dispatch.dispatcher import make_dispatcher
from tileweld.dispatch.key import get_autocast_dtype
from tileweld.dispatch.operator import Gradients, Operator
from tileweld.ops.norm import Norm, get_norm_arguments, get_norm_input_dtypes, view_as_rows, view_optional
from tileweld.planning.plan import Plan

NORM_INPUTS = ("norm_weight", "norm_bias")


class LinearBase(Operator):
    """The base of `linear`, `linears` and the MLPs: an input, an optional norm, and the subclass's linear layers."""

    input: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    norm_kind: str | None
    eps: float | None
    weight_offset: float
    uses_gemm = True

    @property
    def norm(self) -> Norm | None:
        if self.norm_kind is None:
            return None
        return Norm(self.norm_weight, self.norm_bias, self.norm_kind, self.eps, self.weight_offset)

    @property
    def row_count(self) -> int:
        return math.prod(self.input.shape[:-1])

    def get_autocast_input_dtypes(self) -> dict[str, torch.dtype]:
        return self.get_gemm_input_dtypes("input") if self.norm_kind is None else get_norm_input_dtypes(self.input)

    def compute_reference_norm(self) -> Tensor:
        if (norm := self.norm) is None:
            return self.input
        return reference.norm(self.input, reference.get_feature_shape(self.input), *norm)

    def check_residual(self, out_features: int) -> str | None:
        reason = self.check_dtype_and_device(("input", "residual"), same_dtype=False)
        return reason or self.check_shape("residual", (*self.input.shape[:-1], out_features))

    def check_dtypes_and_norm(self) -> str | None:
        norm, names = self.norm, [name for name in self.tensor_names if name != "residual"]
        return (
            self.check_dtype_and_device(names, same_dtype=self.autocast is None)
            or self.check_shape("norm_weight", self.input.shape[-1:])
            or self.check_shape("norm_bias", self.input.shape[-1:])
            or (None if norm is None else norm.check_arguments())
        )

    def allocate_result(
        self, out_features: int, residual: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        dtype = self.get_activated_dtype(self.compute_dtype, activation)
        dtype = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
        return self.input.new_empty((*self.input.shape[:-1], out_features), dtype=dtype)

    def allocate_saved_intermediates(self, *widths: int) -> list[Tensor]:
        """Return the norm's statistics, if any, and then a matrix of preactivations for each of `widths`."""
        row_count, dtype = self.row_count, self.compute_dtype
        statistics = [] if (norm := self.norm) is None else norm.allocate_statistics(self.input, row_count)
        return [*statistics, *(self.input.new_empty((row_count, width), dtype=dtype) for width in widths)]

    def allocate_temporary_matrix(self, width: int) -> Tensor:
        return kernels.common.views.allocate_aligned((self.row_count, width), self.compute_dtype)

    def plan_matrix(self, plan: Plan, view: Tensor | None) -> Any:
        """Return `view` with its leading dimensions flattened, as a copy if its strides require one."""
        return None if view is None else kernels.pointwise.plan_reshape(plan, view, (self.row_count, view.shape[-1]))

    def plan_weight(self, plan: Plan, weight: Tensor | None) -> Any:
        """Return `weight` as [in, out] in the compute dtype. A cast copy lives only as long as this plan's call."""
        return None if weight is None else kernels.gemm.plan_cast(plan, weight.T, self.compute_dtype)

    def plan_layers(
        self,
        plan: Plan,
        saved_intermediates: list[Tensor],
        weight1: Tensor,
        bias1: Tensor | None = None,
        activation: str | None = None,
        weight2: Tensor | None = None,
    ) -> dict[str, Any]:
        """Return the fields of `FusedMlpProblem`, which the forward and backward tasks share."""
        if self.norm is None:
            input, norm = self.plan_matrix(plan, self.input), None
        else:
            input = view_as_rows(plan, self.input, self.input.shape[-1])
            norm = self.norm.plan_row_norm(plan, [view for view in saved_intermediates if view.ndim == 1])
        return {
            "input": input,
            "norm": norm,
            "weight1": self.plan_weight(plan, weight1),
            "bias1": bias1,
            "activation": activation,
            "weight2": self.plan_weight(plan, weight2),
            "tf32": kernels.gemm.uses_tf32(self.compute_dtype, plan.device),
        }

    def make_backward_task(
        self, gradients: Gradients, weight_names: Collection[str], **fields: Any
    ) -> "kernels.fused_mlp.FusedMlpBackward":
        """Return a task that also recomputes the norm's output, if any of `weight_names` needs a gradient."""
        needs_normalized = self.norm_kind is not None and any(name in gradients for name in weight_names)
        return kernels.fused_mlp.FusedMlpBackward(
            input_grad=view_optional(gradients.get("input"), self.row_count, -1),
            norm_weight_grad=gradients.get("norm_weight"),
            norm_bias_grad=gradients.get("norm_bias"),
            normalized=self.allocate_temporary_matrix(self.input.shape[-1]) if needs_normalized else None,
            **fields,
        )

    def plan_parameter_grads(
        self, plan: Plan, grad_output: Tensor, layer_input: Tensor, weight_grad: Tensor | None, bias_grad: Tensor | None
    ) -> None:
        """Compute the gradients of one layer's weight and bias. Either may be None."""
        if weight_grad is None:
            kernels.pointwise.plan_column_sum_reduction(plan, grad_output, bias_grad)
        else:
            kernels.gemm.plan_gemm(
                plan, grad_output.T, layer_input, weight_grad, self.compute_dtype, a_row_sums=bias_grad
            )


def can_use_input_as_residual(input: Tensor, norm: Norm | None) -> bool:
    """Return False if autocast casts `input` down for a GEMM, because the residual needs its full precision."""
    return norm is not None or get_autocast_dtype(input) in (None, getattr(input, "dtype", None))


def get_saved_preactivation(saved_intermediates: list[Tensor]) -> Tensor | None:
    return saved_intermediates[-1] if saved_intermediates and saved_intermediates[-1].ndim == 2 else None


@dataclass(eq=False)
class LinearOperator(LinearBase):
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    activation: str | None
    name = "linear"
    layout_preserving_inputs = ("weight",)
    gradient_aliases: ClassVar = {"residual": "output"}

    def compute_reference(self) -> Tensor:
        return reference.linear(self.compute_reference_norm(), self.weight, self.bias, self.activation, self.residual)

    def check_arguments(self) -> str | None:
        return (
            self.check_layer_arguments("weight", "bias", self.input.shape[-1:])
            or self.check_activation(self.activation)
            or self.check_residual(self.weight.shape[0])
            or self.check_dtypes_and_norm()
        )

    def allocate_outputs(self, training: bool) -> list[Tensor]:
        out_features = self.weight.shape[0]
        out = self.allocate_result(out_features, self.residual, self.activation)
        saved_widths = () if self.activation is None else (out_features,)
        return [out, *(self.allocate_saved_intermediates(*saved_widths) if training else [])]

    def get_saved_input_names(self, grad_input_names: Collection[str]) -> Collection[str]:
        if self.activation is not None:  # a second derivative has to recompute the preactivation
            return "input", "weight", "bias", *NORM_INPUTS
        if self.norm_kind is not None:
            return "input", "weight", *NORM_INPUTS
        return [other for name, other in (("input", "weight"), ("weight", "input")) if name in grad_input_names]

    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        out, *saved_intermediates = outputs
        kernels.fused_mlp.FusedMlpForward(
            **self.plan_layers(plan, saved_intermediates, self.weight, self.bias, self.activation),
            residual=self.plan_matrix(plan, self.residual),
            out=self.plan_matrix(plan, out),
            preactivation=get_saved_preactivation(saved_intermediates),
        ).add_to(plan)

    def backward(
        self, plan: Plan, grads: list[Tensor], saved_intermediates: list[Tensor], gradients: Gradients
    ) -> None:
        grad, bias_grad = self.plan_matrix(plan, grads[0]), gradients.get("bias")
        if self.activation is not None:
            epilogue = kernels.epilogue.make_activation_backward_epilogue(
                self.activation, preactivation=saved_intermediates[-1]
            )
            preactivation_grad = self.allocate_temporary_matrix(len(self.weight))
            kernels.pointwise.plan_pointwise(plan, grad, preactivation_grad, epilogue, column_sums=bias_grad)
            grad, bias_grad = preactivation_grad, None
        layers = self.plan_layers(plan, saved_intermediates, self.weight)
        task = self.make_backward_task(gradients, ("weight",), **layers, grad_output=grad)
        task.add_to(plan)
        self.plan_parameter_grads(plan, grad, task.layer1_input, gradients.get("weight"), bias_grad)


_linear = make_dispatcher(LinearOperator)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Return `activation(F.linear(norm(input), weight, bias)) + residual`."""
    norm_weight, norm_bias, kind, eps, offset = get_norm_arguments(norm)
    return _linear((input, weight, bias, residual, norm_weight, norm_bias), (kind, eps, offset, activation))[0]


def layer_norm_linear(
    input: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
) -> Tensor:
    """Return `linear` with `norm=Norm.layer(norm_weight, norm_bias, eps)`."""
    return _linear((input, weight, bias, None, norm_weight, norm_bias), ("layer", eps, 0.0, activation))[0]

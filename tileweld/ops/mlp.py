"""The two-layer MLP of a transformer, with its norm and residual."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from tileweld import kernels, reference
from tileweld.dispatch.dispatcher import make_dispatcher
from tileweld.dispatch.operator import Gradients
from tileweld.kernels.limits import supports_back_to_back
from tileweld.ops.linear import NORM_INPUTS, LinearBase, can_use_input_as_residual, get_saved_preactivation
from tileweld.ops.norm import Norm, get_norm_arguments
from tileweld.planning.plan import Plan

_LAYER1_INPUTS = ("input", "weight1", "bias1", *NORM_INPUTS)


class MlpBase(LinearBase):
    """The base of `mlp` and `gated_mlp`: an activation, an output layer and a residual follow the first layer."""

    residual: Tensor | None
    activation: str | None
    residual_is_input: bool  # `residual` is then None, and one kernel adds the input's two gradients
    recompute: bool
    gradient_aliases: ClassVar[Mapping[str, str]] = {"residual": "output"}

    def get_residual(self) -> Tensor | None:
        return self.input if self.residual_is_input else self.residual

    def get_residual_grad(self, grad_output: Tensor, gradients: Gradients) -> Tensor | None:
        """Return what the residual connection adds to the input's gradient."""
        return grad_output if self.residual_is_input and "input" in gradients else None

    def check_shared_arguments(self, output_weight_name: str) -> str | None:
        in_features, out_features = self.input.shape[-1], getattr(self, output_weight_name).shape[0]
        if self.residual_is_input and out_features != in_features:
            return f"residual has {in_features} features but {output_weight_name} has {out_features} output features"
        return (
            self.check_activation(self.activation) or self.check_residual(out_features) or self.check_dtypes_and_norm()
        )


@dataclass(eq=False)
class MlpOperator(MlpBase):
    weight1: Tensor
    bias1: Tensor | None
    weight2: Tensor
    bias2: Tensor | None
    name = "mlp"
    layout_preserving_inputs = ("weight1", "weight2")

    def compute_reference(self) -> Tensor:
        hidden = reference.linear(self.compute_reference_norm(), self.weight1, self.bias1, self.activation, None)
        return reference.linear(hidden, self.weight2, self.bias2, None, self.get_residual())

    def check_arguments(self) -> str | None:
        return (
            self.check_layer_arguments("weight1", "bias1", self.input.shape[-1:])
            or self.check_layer_arguments("weight2", "bias2", self.weight1.shape[:1])
            or self.check_shared_arguments("weight2")
        )

    def allocate_outputs(self, training: bool) -> list[Tensor]:
        (hidden_size, in_features), out_features = self.weight1.shape, self.weight2.shape[0]
        # With few features, recomputing the first GEMM is faster than writing the preactivation and reading it again.
        recomputes = self.recompute or supports_back_to_back(self.compute_dtype, in_features, out_features)
        saved_widths = () if recomputes else (hidden_size,)
        out = self.allocate_result(out_features, self.get_residual())
        return [out, *(self.allocate_saved_intermediates(*saved_widths) if training else [])]

    def get_saved_input_names(self, grad_input_names: Collection[str]) -> Collection[str]:
        return *_LAYER1_INPUTS, "weight2"

    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        out, *saved_intermediates = outputs
        kernels.fused_mlp.FusedMlpForward(
            **self.plan_layers(plan, saved_intermediates, self.weight1, self.bias1, self.activation, self.weight2),
            bias2=self.bias2,
            residual=self.plan_matrix(plan, self.get_residual()),
            out=self.plan_matrix(plan, out),
            preactivation=get_saved_preactivation(saved_intermediates),
        ).add_to(plan)

    def backward(
        self, plan: Plan, grads: list[Tensor], saved_intermediates: list[Tensor], gradients: Gradients
    ) -> None:
        grad_output, preactivation = self.plan_matrix(plan, grads[0]), get_saved_preactivation(saved_intermediates)
        preactivation_grad, hidden = (self.allocate_temporary_matrix(len(self.weight1)) for _ in range(2))
        task = self.make_backward_task(
            gradients,
            ("weight1",),
            **self.plan_layers(plan, saved_intermediates, self.weight1, self.bias1, self.activation, self.weight2),
            grad_output=grad_output,
            residual_grad=self.get_residual_grad(grad_output, gradients),
            preactivation_grad=preactivation_grad,
            hidden=hidden if "weight2" in gradients else None,
        )
        needs_layer1_grads, bias1_grad = any(name in gradients for name in _LAYER1_INPUTS), gradients.get("bias1")
        if needs_layer1_grads and preactivation is not None:
            task.plan_preactivation_grad(plan, preactivation, bias1_grad)
            bias1_grad = None
        elif needs_layer1_grads:
            task.add_to(plan)
        elif "weight2" in gradients and preactivation is not None:
            epilogue = kernels.epilogue.make_linear_epilogue(self.activation)
            kernels.pointwise.plan_pointwise(plan, preactivation, hidden, epilogue)
        elif "weight2" in gradients:
            task.plan_layer1_forward(plan, self.activation, hidden)
        # The second layer comes first, so that `hidden` is freed before anything else is allocated.
        self.plan_parameter_grads(plan, grad_output, hidden, gradients.get("weight2"), gradients.get("bias2"))
        if needs_layer1_grads and preactivation is not None:
            task.drop_layer2().add_to(plan)
        self.plan_parameter_grads(plan, preactivation_grad, task.layer1_input, gradients.get("weight1"), bias1_grad)


_mlp = make_dispatcher(MlpOperator)


def mlp(
    input: Tensor,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor,
    bias2: Tensor | None,
    *,
    norm: Norm | None = None,
    activation: str | None = "gelu",
    residual: Tensor | None = None,
    recompute: bool = False,
) -> Tensor:
    """Return `F.linear(activation(F.linear(norm(input), weight1, bias1)), weight2, bias2) + residual`.

    One hidden-sized tensor is saved for backward. With `recompute` none is, and backward repeats the first GEMM.
    """
    norm_weight, norm_bias, kind, eps, offset = get_norm_arguments(norm)
    residual_is_input = residual is input and can_use_input_as_residual(input, norm)
    tensors = input, weight1, bias1, weight2, bias2, None if residual_is_input else residual, norm_weight, norm_bias
    return _mlp(tensors, (kind, eps, offset, activation, residual_is_input, recompute))[0]

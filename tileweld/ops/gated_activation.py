"""The gating of SwiGLU and GeGLU, without their linear layers."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from tileweld import kernels, reference
from tileweld.dispatch.dispatcher import make_dispatcher
from tileweld.dispatch.operator import Gradients, Operator, allocate_dense_like
from tileweld.planning.plan import Plan


@dataclass(eq=False)
class GatedActivationOperator(Operator):
    gate: Tensor
    up: Tensor
    activation: str | None
    name = "gated_activation"
    layout_preserving_inputs = ("gate", "up")

    def compute_reference(self) -> Tensor:
        return reference.apply_activation(self.gate, self.activation) * self.up

    def check_arguments(self) -> str | None:
        return (
            self.check_activation(self.activation)
            or self.check_dtype_and_device(self.tensor_names, same_dtype=False)
            or self.check_shape("up", self.gate.shape)
        )

    def allocate_outputs(self, training: bool) -> list[Tensor]:
        activated_dtype = self.get_activated_dtype(self.gate.dtype, self.activation)
        return [allocate_dense_like(self.gate, torch.promote_types(activated_dtype, self.up.dtype))]

    def get_saved_input_names(self, grad_input_names: Collection[str]) -> Collection[str]:
        return self.tensor_names

    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        epilogue = kernels.epilogue.make_gated_epilogue(self.activation, up=self.up)
        kernels.pointwise.plan_pointwise(plan, self.gate, outputs[0], epilogue)

    def backward(
        self, plan: Plan, grads: list[Tensor], saved_intermediates: list[Tensor], gradients: Gradients
    ) -> None:
        epilogue = kernels.epilogue.make_gated_backward_epilogue(
            self.activation, gate=self.gate, up=self.up, up_grad=gradients.get("up")
        )
        kernels.pointwise.plan_pointwise(plan, grads[0], gradients.get("gate"), epilogue)


_gated_activation = make_dispatcher(GatedActivationOperator)


def gated_activation(gate: Tensor, up: Tensor, activation: str | None = "silu") -> Tensor:
    """Return `activation(gate) * up`, for MLPs that `gated_mlp` cannot replace, such as those with LoRA adapters."""
    return _gated_activation((gate, up), (activation,))[0]

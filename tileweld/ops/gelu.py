"""GELU with a fused bias."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from tileweld import kernels, reference
from tileweld.dispatch.dispatcher import make_dispatcher
from tileweld.dispatch.operator import Gradients, Operator, allocate_dense_like
from tileweld.planning.plan import Plan


@dataclass(eq=False)
class GeluOperator(Operator):
    input: Tensor
    bias: Tensor | None
    approximate: str
    name = "gelu"
    layout_preserving_inputs = ("input",)

    def compute_reference(self) -> Tensor:
        return reference.gelu(self.input, self.bias, self.approximate)

    def check_arguments(self) -> str | None:
        if self.approximate not in tuple(reference.GELU_BY_APPROXIMATE):  # `approximate` may be unhashable
            return f"approximate is {self.approximate!r}, expected 'none' or 'tanh'"
        if self.bias is not None and self.input.ndim == 0:
            return "input is 0-dimensional, so it has no dimension for bias"
        reason = self.check_dtype_and_device(("input", "bias"), same_dtype=False)
        return reason or self.check_shape("bias", self.input.shape[-1:])

    def allocate_outputs(self, training: bool) -> list[Tensor]:
        dtype = self.input.dtype if self.bias is None else torch.promote_types(self.input.dtype, self.bias.dtype)
        return [allocate_dense_like(self.input, dtype)]

    def get_saved_input_names(self, grad_input_names: Collection[str]) -> Collection[str]:
        return self.tensor_names

    @property
    def _activation(self) -> str:
        return reference.GELU_BY_APPROXIMATE[self.approximate]

    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        epilogue = kernels.epilogue.make_linear_epilogue(self._activation, bias=self.bias)
        kernels.pointwise.plan_pointwise(plan, self.input, outputs[0], epilogue)

    def backward(
        self, plan: Plan, grads: list[Tensor], saved_intermediates: list[Tensor], gradients: Gradients
    ) -> None:
        epilogue = kernels.epilogue.make_activation_backward_epilogue(
            self._activation, preactivation=self.input, bias=self.bias
        )
        kernels.pointwise.plan_pointwise(
            plan, grads[0], gradients.get("input"), epilogue, column_sums=gradients.get("bias")
        )


_gelu = make_dispatcher(GeluOperator)


def gelu(input: Tensor, bias: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    """Return `F.gelu(input + bias, approximate=approximate)`, where `bias` has the size of the last dimension."""
    return _gelu((input, bias), (approximate,))[0]

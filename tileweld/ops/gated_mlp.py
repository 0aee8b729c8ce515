"""The gated MLP of a transformer (SwiGLU, GeGLU), with its norm and residual."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from tileweld import kernels, reference
from tileweld.dispatch.dispatcher import make_dispatcher
from tileweld.dispatch.operator import Gradients
from tileweld.ops.linear import NORM_INPUTS, can_use_input_as_residual
from tileweld.ops.mlp import MlpBase
from tileweld.ops.norm import Norm, get_norm_arguments
from tileweld.planning.plan import Plan

_LAYER1_INPUTS = ("input", "gate", "up", *NORM_INPUTS)


@dataclass(eq=False)
class GatedMlpOperator(MlpBase):
    gate: Tensor
    up: Tensor
    down: Tensor
    name = "gated_mlp"
    layout_preserving_inputs = ("gate", "up", "down")

    def compute_reference(self) -> Tensor:
        normalized = self.compute_reference_norm()
        activated = reference.linear(normalized, self.gate, None, self.activation, None)
        hidden = activated * reference.linear(normalized, self.up, None, None, None)
        return reference.linear(hidden, self.down, None, None, self.get_residual())

    def check_arguments(self) -> str | None:
        return (
            self.check_layer_arguments("gate", None, self.input.shape[-1:])
            or self.check_shape("up", self.gate.shape)
            or self.check_layer_arguments("down", None, self.gate.shape[:1])
            or self.check_shared_arguments("down")
        )

    def allocate_outputs(self, training: bool) -> list[Tensor]:
        saved_widths = () if self.recompute else (self.gate.shape[0],) * 2
        out = self.allocate_result(self.down.shape[0], self.get_residual())
        return [out, *(self.allocate_saved_intermediates(*saved_widths) if training else [])]

    def get_saved_input_names(self, grad_input_names: Collection[str]) -> Collection[str]:
        return *_LAYER1_INPUTS, "down"

    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        out, *saved_intermediates = outputs
        projections = [] if self.recompute else saved_intermediates[-2:]
        self._plan_forward(plan, saved_intermediates, self.down, self.plan_matrix(plan, out), projections)

    def _plan_forward(
        self, plan: Plan, saved_intermediates: list[Tensor], down: Tensor | None, out: Tensor, projections: list[Tensor]
    ) -> None:
        """Compute the MLP's result or, if `down` is None, the hidden activations.

        `projections` is empty, or receives the results of the gate and up GEMMs.
        """
        gate_out, up_out = projections or (None, None)
        kernels.fused_mlp.FusedMlpForward(
            **self.plan_layers(plan, saved_intermediates, self.gate, None, self.activation, down),
            residual=None if down is None else self.plan_matrix(plan, self.get_residual()),
            out=out,
            preactivation=gate_out,
            weight_up=self.plan_weight(plan, self.up),
            up_out=up_out,
        ).add_to(plan)

    def backward(
        self, plan: Plan, grads: list[Tensor], saved_intermediates: list[Tensor], gradients: Gradients
    ) -> None:
        grad_output = self.plan_matrix(plan, grads[0])
        needs_layer1_grads = any(name in gradients for name in _LAYER1_INPUTS)
        gate_grad, up_grad, hidden = (self.allocate_temporary_matrix(len(self.gate)) for _ in range(3))
        # Recomputed projections are overwritten by their own gradients.
        gate_out, up_out = (gate_grad, up_grad) if self.recompute else saved_intermediates[-2:]
        epilogue_writes_hidden = needs_layer1_grads and not self.recompute and "down" in gradients

        def plan_projection_grads() -> None:
            epilogue = kernels.epilogue.make_gated_backward_epilogue(
                self.activation,
                gate=gate_out,
                up=up_out,
                up_grad=up_grad,
                gated=hidden if epilogue_writes_hidden else None,
            )
            down = self.plan_weight(plan, self.down)
            kernels.gemm.plan_gemm(plan, grad_output, down.T, gate_grad, self.compute_dtype, epilogue)

        if self.recompute:
            self._plan_forward(plan, [], None, hidden, [gate_out, up_out] if needs_layer1_grads else [])
        elif epilogue_writes_hidden:
            plan_projection_grads()
        elif not needs_layer1_grads:
            epilogue = kernels.epilogue.make_gated_epilogue(self.activation, up=up_out)
            kernels.pointwise.plan_pointwise(plan, gate_out, hidden, epilogue)
        self.plan_parameter_grads(plan, grad_output, hidden, gradients.get("down"), None)
        if not needs_layer1_grads:
            return
        if not epilogue_writes_hidden:
            plan_projection_grads()
        task = self.make_backward_task(
            gradients,
            ("gate", "up"),
            **self.plan_layers(plan, saved_intermediates, self.gate),
            grad_output=gate_grad,
            residual_grad=self.get_residual_grad(grad_output, gradients),
        )
        task.plan_input_grad(plan, [(gate_grad, task.weight1), (up_grad, self.plan_weight(plan, self.up))])
        self.plan_parameter_grads(plan, gate_grad, task.layer1_input, gradients.get("gate"), None)
        self.plan_parameter_grads(plan, up_grad, task.layer1_input, gradients.get("up"), None)


_gated_mlp = make_dispatcher(GatedMlpOperator)


def gated_mlp(
    input: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    norm: Norm | None = None,
    activation: str | None = "silu",
    residual: Tensor | None = None,
    recompute: bool = False,
) -> Tensor:
    """Return `F.linear(activation(F.linear(x, gate)) * F.linear(x, up), down) + residual`, where x is `norm(input)`.

    The gate and up projections are saved for backward. With `recompute` neither is, and backward repeats them.
    """
    norm_weight, norm_bias, kind, eps, offset = get_norm_arguments(norm)
    residual_is_input = residual is input and can_use_input_as_residual(input, norm)
    tensors = input, gate, up, down, None if residual_is_input else residual, norm_weight, norm_bias
    return _gated_mlp(tensors, (kind, eps, offset, activation, residual_is_input, recompute))[0]

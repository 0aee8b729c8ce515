"""Several linear layers with the same input, such as the q, k and v projections, as one GEMM."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tileweld import kernels
from tileweld.compat.dispatch_state import get_dispatch_mode_count
from tileweld.dispatch.dispatcher import make_dispatcher
from tileweld.dispatch.operator import Gradients
from tileweld.ops.linear import NORM_INPUTS, LinearBase, can_use_input_as_residual, linear
from tileweld.ops.norm import Norm, get_norm_arguments
from tileweld.planning.plan import Plan

_WEIGHT_NAMES = ("weight0", "weight1", "weight2")
_BIAS_NAMES = ("bias0", "bias1", "bias2")


@dataclass(eq=False)
class LinearsOperator(LinearBase):
    weight0: Tensor
    weight1: Tensor
    weight2: Tensor | None
    bias0: Tensor | None
    bias1: Tensor | None
    bias2: Tensor | None
    passes_input: bool  # the input is also the last output, so that backward adds that gradient without another pass
    name = "linears"
    layout_preserving_inputs = _WEIGHT_NAMES

    @property
    def num_outputs(self) -> int:
        return len(self._layers) + self.passes_input

    @property
    def passthrough_output_index(self) -> int | None:
        return len(self._layers) if self.passes_input else None

    @property
    def _layers(self) -> list[tuple[Tensor, Tensor | None]]:
        """(weight, bias) of each layer."""
        layers = [(self.weight0, self.bias0), (self.weight1, self.bias1)]
        return layers if self.weight2 is None else [*layers, (self.weight2, self.bias2)]

    @property
    def _passthrough_outputs(self) -> list[Tensor]:
        return [self.input] if self.passes_input else []

    def get_dependencies(self, output_index: int) -> Collection[str]:
        if output_index == self.passthrough_output_index:
            return ("input",)
        return "input", *NORM_INPUTS, _WEIGHT_NAMES[output_index], _BIAS_NAMES[output_index]

    def compute_reference(self) -> tuple[Tensor, ...]:
        normalized = self.compute_reference_norm()
        return *(F.linear(normalized, weight, bias) for weight, bias in self._layers), *self._passthrough_outputs

    def check_arguments(self) -> str | None:
        for weight_name, bias_name in zip(_WEIGHT_NAMES, _BIAS_NAMES, strict=True):
            if reason := self.check_layer_arguments(weight_name, bias_name, self.input.shape[-1:]):
                return reason
        return self.check_dtypes_and_norm()

    def allocate_outputs(self, training: bool) -> list[Tensor]:
        results = [self.allocate_result(weight.shape[0]) for weight, _ in self._layers]
        return [*results, *self._passthrough_outputs, *(self.allocate_saved_intermediates() if training else [])]

    def get_saved_input_names(self, grad_input_names: Collection[str]) -> Collection[str]:
        needs_input = self.norm_kind is not None or any(name in grad_input_names for name in _WEIGHT_NAMES)
        return *_WEIGHT_NAMES, *NORM_INPUTS, *(["input"] if needs_input else [])

    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        first_out, *extra_outs = (self.plan_matrix(plan, out) for out in outputs[: len(self._layers)])
        extra_n_segments = tuple(
            kernels.gemm.NSegment(self.plan_weight(plan, weight), bias, out)
            for (weight, bias), out in zip(self._layers[1:], extra_outs, strict=True)
        )
        layers = self.plan_layers(plan, outputs[self.num_outputs :], self.weight0, self.bias0)
        kernels.fused_mlp.FusedMlpForward(**layers, out=first_out, extra_n_segments=extra_n_segments).add_to(plan)

    def backward(
        self, plan: Plan, grads: list[Tensor], saved_intermediates: list[Tensor], gradients: Gradients
    ) -> None:
        grads = [self.plan_matrix(plan, grad) for grad in grads]
        residual_grad = grads.pop() if self.passes_input else None
        layers = self.plan_layers(plan, saved_intermediates, self.weight0)
        task = self.make_backward_task(
            gradients, _WEIGHT_NAMES, **layers, grad_output=grads[0], residual_grad=residual_grad
        )
        weights = [self.plan_weight(plan, weight) for weight, _ in self._layers]
        task.plan_input_grad(plan, list(zip(grads, weights, strict=True)))
        for grad, weight_name, bias_name in zip(grads, _WEIGHT_NAMES, _BIAS_NAMES, strict=False):
            self.plan_parameter_grads(
                plan, grad, task.layer1_input, gradients.get(weight_name), gradients.get(bias_name)
            )


_linears = make_dispatcher(LinearsOperator)


def linears(
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    norm: Norm | None = None,
) -> tuple[Tensor, ...]:
    """Return `F.linear(norm(input), weight, bias)` for each weight. Up to three layers share a launch."""
    count = len(weights)
    weights, biases = tuple(weights), (None,) * count if biases is None else tuple(biases)
    if count == 0:
        raise ValueError("weights must not be empty")
    if len(biases) != count:
        raise ValueError(f"biases must match weights in length, but len(biases)={len(biases)} and len(weights)={count}")
    if weights[min(count, 3) - 1] is None:  # the operator would read it as a call with fewer layers
        raise TypeError(f"weights must be tensors, but weights[{min(count, 3) - 1}] is None")
    if count == 1:
        return (linear(input, weights[0], biases[0], norm=norm),)
    if count > 3:
        return linears(input, weights[:3], biases[:3], norm=norm) + linears(input, weights[3:], biases[3:], norm=norm)
    return _call_operator(input, weights, biases, norm, False)


def linears_and_input(
    input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], norm: Norm | None
) -> tuple[Tensor, ...]:
    """Return `linears` of two or three weights, followed by `input`.

    Using that last output as a residual saves backward a separate pass to add the two gradients of `input`.
    """
    is_traced = torch.compiler.is_compiling() or get_dispatch_mode_count()  # a registered op cannot return its input
    if not input.requires_grad or is_traced or not can_use_input_as_residual(input, norm):
        return *_call_operator(input, weights, biases, norm, False), input
    return _call_operator(input, weights, biases, norm, True)


def _call_operator(
    input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], norm: Norm | None, passes_input: bool
) -> tuple[Tensor, ...]:
    norm_weight, norm_bias, kind, eps, offset = get_norm_arguments(norm)
    padding = (None,) * (3 - len(weights))
    tensors = input, *weights, *padding, *biases, *padding, norm_weight, norm_bias
    return _linears(tensors, (kind, eps, offset, passes_input))

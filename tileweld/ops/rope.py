"""Rotary position embedding."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from tileweld import kernels, reference
from tileweld.dispatch.dispatcher import make_dispatcher
from tileweld.dispatch.operator import Gradients, Operator, allocate_dense_like, format_sizes
from tileweld.planning.plan import Plan


@dataclass(eq=False)
class RopeOperator(Operator):
    q: Tensor
    k: Tensor
    cos: Tensor
    sin: Tensor
    name = "rope"
    layout_preserving_inputs = ("q", "k")
    non_differentiable_inputs = ("cos", "sin")

    @property
    def num_outputs(self) -> int:
        return 2

    def get_dependencies(self, output_index: int) -> Collection[str]:
        return self.tensor_names[output_index], *self.non_differentiable_inputs

    def compute_reference(self) -> tuple[Tensor, Tensor]:
        return reference.rope(self.q, self.cos, self.sin), reference.rope(self.k, self.cos, self.sin)

    def check_arguments(self) -> str | None:
        q, k, cos = self.q, self.k, self.cos
        if q.ndim != 4:
            return f"q has shape {format_sizes(q.shape)}, not [batch, heads, seq_len, head_dim]"
        batch, _, seq_len, head_dim = q.shape
        if reason := self.check_shape("k", (batch, *k.shape[1:2], seq_len, head_dim)):
            return reason
        has_valid_rows = cos.ndim == 3 and (cos.shape[0] == 1 or cos.shape[0] == batch) and cos.shape[1] == seq_len
        if not has_valid_rows or cos.shape[2] > head_dim or cos.shape[2] % 2:
            expected = f"[batch or 1, {format_sizes(seq_len)}, an even number up to {format_sizes(head_dim)}]"
            return f"cos has shape {format_sizes(cos.shape)}, not {expected}"
        return self.check_shape("sin", cos.shape) or self.check_dtype_and_device(self.tensor_names, same_dtype=False)

    def allocate_outputs(self, training: bool) -> list[Tensor]:
        cos_dtype = torch.promote_types(self.cos.dtype, self.sin.dtype)
        return [
            allocate_dense_like(tensor, torch.promote_types(tensor.dtype, cos_dtype)) for tensor in (self.q, self.k)
        ]

    def get_saved_input_names(self, grad_input_names: Collection[str]) -> Collection[str]:
        return self.non_differentiable_inputs

    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        plan.add_task(kernels.rope.RopeTask(self.cos, self.sin, self.q, outputs[0], self.k, outputs[1], backward=False))

    def backward(
        self, plan: Plan, grads: list[Tensor], saved_intermediates: list[Tensor], gradients: Gradients
    ) -> None:
        grad_q, grad_k = gradients.get("q"), gradients.get("k")
        q_grad_output, k_grad_output = None if grad_q is None else grads[0], None if grad_k is None else grads[1]
        task = kernels.rope.RopeTask(self.cos, self.sin, q_grad_output, grad_q, k_grad_output, grad_k, backward=True)
        plan.add_task(task)


_rope = make_dispatcher(RopeOperator)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate the first `rotary_dim` features of each head, as two halves, and copy the rest.

    As in transformers, `q` and `k` are [batch, heads, seq_len, head_dim], and `cos` and `sin` are
    [batch or 1, seq_len, rotary_dim].
    """
    q, k = _rope((q, k, cos, sin), ())
    return q, k

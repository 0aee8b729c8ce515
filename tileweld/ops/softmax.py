"""Softmax with a fused scale and masks, and log-softmax."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tileweld import kernels, reference
from tileweld.compat.softmax import compute_softmax_backward
from tileweld.dispatch.dispatcher import make_dispatcher
from tileweld.dispatch.operator import DTYPES, Gradients, Operator, autocasts_to_float32, format_sizes, require_int
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import Plan

_UPCAST_BY_AUTOCAST = autocasts_to_float32("softmax.int")


@dataclass(eq=False)
class SoftmaxOperator(Operator):
    input: Tensor
    mask: Tensor | None
    dim: int
    dtype: torch.dtype | None
    scale: float
    causal: bool
    log: bool
    name = "softmax"
    num_saved_outputs = 1

    @property
    def public_name(self) -> str:
        return "log_softmax" if self.log else "softmax"

    def compute_reference(self) -> Tensor:
        return reference.softmax(self.input, self.mask, self.dim, self.dtype, self.scale, self.causal, self.log)

    @property
    def _has_additive_mask(self) -> bool:
        return self.mask is not None and self.mask.dtype != torch.bool

    def check_arguments(self) -> str | None:
        rank = max(self.input.ndim, 1)
        if not isinstance(self.dim, int) or not -rank <= self.dim < rank:
            return f"dim is {self.dim!r}, expected an int from {-rank} to {rank - 1}"
        if self.dtype is not None and self.dtype not in DTYPES:
            return f"dtype is {self.dtype}, but the kernels support only float32, float16 and bfloat16"
        if not isinstance(self.scale, int | float):
            return f"scale is a {type(self.scale).__name__}, expected a float"
        if self.causal and self.dim % rank != rank - 1:
            return f"causal is True but dim is {self.dim}, not the last dimension"
        if self.mask is not None:
            sizes = zip(reversed(self.mask.shape), reversed(self.input.shape), strict=False)
            if self.mask.ndim > self.input.ndim or any(size != 1 and size != input_size for size, input_size in sizes):
                mask_shape, input_shape = format_sizes(self.mask.shape), format_sizes(self.input.shape)
                return f"mask has shape {mask_shape}, which does not broadcast to {input_shape}"
            if self.mask.device != self.input.device:
                return f"mask is on {self.mask.device} but input is on {self.input.device}"
            if self._has_additive_mask and not self.mask.is_floating_point():
                return f"mask is {self.mask.dtype}, expected torch.bool or a floating-point dtype"
        return self.check_dtype_and_device(("input",), same_dtype=False)

    def allocate_outputs(self, training: bool) -> list[Tensor]:
        dtype = self.input.dtype
        if self.autocast is not None and _UPCAST_BY_AUTOCAST:
            dtype = torch.float32
        elif self.mask is not None and (self.mask.ndim or not self.input.ndim):
            dtype = torch.promote_types(dtype, self.mask.dtype)
        return [self.input.new_empty(self.input.shape, dtype=self.dtype or dtype)]

    def get_saved_input_names(self, grad_input_names: Collection[str]) -> Collection[str]:
        return () if self._has_additive_mask else ("mask",)

    def _add_softmax(self, plan: Plan, mask: Tensor | None, **views: Any) -> None:
        mask = None if mask is None else mask.expand(self.input.shape)
        scale = None if self.scale == 1 else float(self.scale)
        task = kernels.softmax.SoftmaxTask(**views, mask=mask, scale=scale, log=self.log, causal=bool(self.causal))
        kernels.softmax.plan_softmax(plan, self.dim, task)

    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        self._add_softmax(plan, self.mask, input=self.input, out=outputs[0])

    def backward(
        self, plan: Plan, grads: list[Tensor], saved_intermediates: list[Tensor], gradients: Gradients
    ) -> None:
        unscaled_grad = grad_mask = gradients.get("mask")
        shape = self.input.shape
        if grad_mask is not None and grad_mask.numel() < math.prod(shape):
            # The dimensions that the mask is broadcast over go outermost, so that one column sum reduces them.
            sizes = (1,) * (len(shape) - grad_mask.ndim) + grad_mask.shape
            order = sorted(range(len(shape)), key=lambda dim: sizes[dim] != 1)
            unreduced = allocate_temporary(tuple(shape[dim] for dim in order), grads[0].dtype)
            unscaled_grad = unreduced.permute([order.index(dim) for dim in range(len(shape))])
        views = {"input": saved_intermediates[0], "grad_output": grads[0], "out": gradients.get("input")}
        self._add_softmax(
            plan,
            None if self._has_additive_mask else self.mask,
            **views,
            unscaled_grad=None if unscaled_grad is None else unscaled_grad.view(shape),
        )
        if grad_mask is not None and unscaled_grad is not grad_mask:
            kernels.pointwise.plan_pointwise(
                plan, unreduced.view(-1, grad_mask.numel()), None, column_sums=grad_mask.view(-1)
            )

    def compute_reference_gradients(
        self, grads: list[Tensor], saved_intermediates: list[Tensor], grad_input_names: Sequence[str]
    ) -> Sequence[Tensor]:
        """Forward saves the output and not the logits, so compute the gradient from the output."""
        (grad_output,), (output,) = grads, saved_intermediates
        grad_logits = compute_softmax_backward(grad_output, output, self.dim, self.log)
        grad_logits = reference.apply_mask(
            grad_logits, None if self._has_additive_mask else self.mask, self.causal, 0.0
        )
        mask_shape = () if self.mask is None else self.mask.shape
        return [
            grad_logits * self.scale if name == "input" else grad_logits.sum_to_size(mask_shape)
            for name in grad_input_names
        ]


_softmax = make_dispatcher(SoftmaxOperator)


def softmax(
    input: Tensor,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """`torch.softmax` of `input * scale`, after masking. A fully masked row is NaN.

    `mask` broadcasts to the input, and is boolean (True keeps) or added. With `causal`, the last two dimensions are
    queries and keys, and the last query attends to every key.
    """
    if dtype is not None and dtype is not torch.float32:
        input = input.to(dtype)  # as in PyTorch, where a narrowing cast rounds the logits first
    return _softmax((input, mask), (require_int("dim", dim), dtype, scale, causal, False))[0]


def log_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.log_softmax`."""
    if dtype is not None and dtype is not torch.float32:
        input = input.to(dtype)
    return _softmax((input, None), (require_int("dim", dim), dtype, 1.0, False, True))[0]

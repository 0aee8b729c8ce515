"""Cross-entropy of logits against class labels."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tileweld import kernels, reference
from tileweld.dispatch.dispatcher import make_dispatcher
from tileweld.dispatch.operator import Gradients, Operator, require_int
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import Plan


class LossOperator(Operator):
    """The base of `cross_entropy` and `linear_cross_entropy`. Subclasses declare these attributes as fields."""

    input: Tensor
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float | None
    non_differentiable_inputs = ("weight",)

    def compute_reference_loss(self, logits: Tensor, target: Tensor, dtype: torch.dtype | None) -> Tensor:
        options = self.ignore_index, self.reduction, self.label_smoothing, self.softcap
        return reference.cross_entropy(logits, target, self.weight, *options, dtype)

    def check_loss_arguments(self, target_shape: Sequence[int], class_count: int, same_dtype: bool) -> str | None:
        if self.target.device != self.input.device:
            return f"target is on {self.target.device} but input is on {self.input.device}"
        if self.reduction not in ("mean", "sum", "none"):
            return f"reduction is {self.reduction!r}, expected 'mean', 'sum' or 'none'"
        if not isinstance(self.ignore_index, int):
            return f"ignore_index is {self.ignore_index!r}, expected an int"
        if not (isinstance(self.label_smoothing, int | float) and 0 <= self.label_smoothing <= 1):
            return f"label_smoothing is {self.label_smoothing!r}, expected a float from 0 to 1"
        if self.softcap is not None and not (isinstance(self.softcap, int | float) and self.softcap > 0):
            return f"softcap must be positive or None, not {self.softcap!r}"
        if self.target.dtype != torch.int64:  # after the options, because PyTorch accepts class probabilities
            return f"target is {self.target.dtype}, but the kernels support only torch.int64 labels"
        return (
            self.check_shape("target", target_shape)
            or self.check_shape("weight", (class_count,))
            or self.check_dtype_and_device(("input", "weight"), same_dtype)
        )

    def allocate_loss(self, dtype: torch.dtype) -> Tensor:
        return self.input.new_empty(self.target.shape if self.reduction == "none" else (), dtype=dtype)

    def allocate_float32(self, *shape: int) -> Tensor:
        return self.input.new_empty(shape, dtype=torch.float32)

    def plan_options(self, plan: Plan, mean_target: Tensor | None = None) -> Any:
        """Return the kernels' options. For `mean_target`, see `plan_class_weight_statistics`."""
        smoothing, softcap = (float(value) if value else None for value in (self.label_smoothing, self.softcap))
        options = kernels.cross_entropy.CrossEntropyOptions(self.weight, None, self.ignore_index, smoothing, softcap)
        return kernels.cross_entropy.plan_class_weight_statistics(plan, options, mean_target)

    def allocate_row_losses(self, out: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return buffers for each row's loss and, for a mean, its terms of the denominator."""
        row_count = self.target.numel()
        losses = out.view(row_count) if self.reduction == "none" else allocate_temporary((row_count,), torch.float32)
        return losses, allocate_temporary((row_count, 2), torch.float32) if self.reduction == "mean" else None


@dataclass(eq=False)
class CrossEntropyOperator(LossOperator):
    input: Tensor
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float | None
    dtype: torch.dtype | None
    name = "cross_entropy"
    layout_preserving_inputs = ("input",)

    def compute_reference(self) -> Tensor:
        return self.compute_reference_loss(self.input, self.target, self.dtype)

    def check_arguments(self) -> str | None:
        shape = self.input.shape
        if not shape:
            return "input has no dimension for classes"
        if self.dtype not in (None, torch.float32):
            return f"dtype is {self.dtype}, but the kernels support only None and torch.float32"
        target_shape, class_count = ((), shape[0]) if len(shape) == 1 else ((shape[0], *shape[2:]), shape[1])
        return self.check_loss_arguments(
            target_shape, class_count, same_dtype=self.autocast is None and self.dtype is None
        )

    def allocate_outputs(self, training: bool) -> list[Tensor]:
        out = self.allocate_loss(self.input.dtype if self.autocast is None and self.dtype is None else torch.float32)
        if not training:
            return [out]
        return [
            out,
            self.allocate_float32(self.target.numel(), 2),
            *([self.allocate_float32(1)] if self.reduction == "mean" else []),
        ]

    def get_saved_input_names(self, grad_input_names: Collection[str]) -> Collection[str]:
        return self.tensor_names

    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        out, (statistics, grad_scale) = outputs[0], outputs[1:] + [None] * (3 - len(outputs))
        options, (losses, denominator_terms) = self.plan_options(plan), self.allocate_row_losses(out)
        logits = _move_classes_last(self.input)
        task = kernels.cross_entropy.CrossEntropyTask(
            logits, self.target, options, losses, denominator_terms, statistics
        )
        kernels.cross_entropy.plan_cross_entropy(plan, task)
        if self.reduction != "none":
            kernels.cross_entropy.plan_loss_reduction(
                plan, options, losses, denominator_terms, out, grad_scale, uses_loss_scale=False
            )

    def backward(
        self, plan: Plan, grads: list[Tensor], saved_intermediates: list[Tensor], gradients: Gradients
    ) -> None:
        statistics, grad_scale = (*saved_intermediates, None)[:2]
        task = kernels.cross_entropy.CrossEntropyTask(
            _move_classes_last(self.input),
            self.target,
            self.plan_options(plan),
            saved_statistics=statistics,
            grad_losses=grads[0],
            grad_scale=grad_scale,
            grad_logits=_move_classes_last(gradients["input"]),
        )
        kernels.cross_entropy.plan_cross_entropy(plan, task)


def _move_classes_last(view: Tensor) -> Tensor:
    return view.movedim(1, -1) if view.ndim > 2 else view


_cross_entropy = make_dispatcher(CrossEntropyOperator)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.cross_entropy`, of `softcap * tanh(input / softcap)` if `softcap` is given.

    `dtype=torch.float32` is equivalent to casting `input` and `weight` first, but makes no copy.
    """
    options = require_int("ignore_index", ignore_index), reduction, label_smoothing, softcap, dtype
    return _cross_entropy((input, target, weight), options)[0]

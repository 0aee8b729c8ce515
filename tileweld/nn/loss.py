"""A model's output layer and its cross-entropy loss as one module."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tileweld import reference
from tileweld.nn import drop_ins, submodules
from tileweld.ops.cross_entropy import cross_entropy
from tileweld.ops.linear_cross_entropy import WORKING_BYTES, linear_cross_entropy


class LinearCrossEntropyLoss(Module):
    """The float32 loss of `linear(input)`, with one label per token. Its children are `linear` and `loss`."""

    linear: Module
    loss: torch.nn.CrossEntropyLoss

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = False,
        *,
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        working_bytes: int = WORKING_BYTES,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(in_features, num_classes, bias, device, dtype)
        ignore_index = -100 if ignore_index is None else ignore_index
        self.loss = torch.nn.CrossEntropyLoss(weight, None, ignore_index, None, reduction, label_smoothing).to(device)
        self.softcap, self.working_bytes = softcap, working_bytes

    @classmethod
    def from_modules(
        cls,
        linear: Module,
        loss: torch.nn.CrossEntropyLoss | None = None,
        *,
        softcap: float | None = None,
        working_bytes: int = WORKING_BYTES,
    ) -> "LinearCrossEntropyLoss":
        """Build a block that shares the given modules, including their parameters and options."""
        submodules.require_type("linear", linear, torch.nn.Linear)
        block = cls(1, 1, softcap=softcap, working_bytes=working_bytes, device="meta")
        block.linear, block.loss, block.training = linear, block.loss if loss is None else loss, linear.training
        submodules.require_type("loss", block.loss, torch.nn.CrossEntropyLoss)
        return block

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        layer: Any = self.linear
        options: Any = drop_ins.get_loss_options(self.loss) | {"softcap": self.softcap}
        can_fuse_loss = submodules.is_unmodified(self.loss, (torch.nn.CrossEntropyLoss, drop_ins.CrossEntropyLoss))
        if can_fuse_loss and submodules.is_unmodified(layer, submodules.LINEAR_TYPES):
            return linear_cross_entropy(
                input, layer.weight, target, layer.bias, working_bytes=self.working_bytes, **options
            )
        logits = layer(input)
        loss_dtype = torch.promote_types(logits.dtype, torch.float32)
        if can_fuse_loss:
            return reference.compute_token_loss(
                functools.partial(cross_entropy, dtype=loss_dtype, **options), logits, target
            )
        buffers = {} if self.loss.weight is None else {"weight": self.loss.weight.to(loss_dtype)}
        capped_logits = reference.apply_softcap(logits.to(loss_dtype), self.softcap)
        return reference.compute_token_loss(
            lambda *arguments: torch.func.functional_call(self.loss, buffers, arguments), capped_logits, target
        )

    def extra_repr(self) -> str:
        return f"softcap={self.softcap}, working_bytes={self.working_bytes}"

"""Subclasses that override only `forward`, so constructors, initialization and `state_dict` are PyTorch's."""

from typing import Any

import torch
from torch import Tensor

from tileweld.compat.modules import get_implicit_softmax_dim
from tileweld.ops.cross_entropy import cross_entropy
from tileweld.ops.gelu import gelu
from tileweld.ops.linear import linear
from tileweld.ops.norm import layer_norm, rms_norm
from tileweld.ops.softmax import log_softmax, softmax

_WARNING_STACK_LEVEL = 5


class GELU(torch.nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return gelu(input, approximate=self.approximate)


def _get_dim(module: torch.nn.Softmax | torch.nn.LogSoftmax, input: Tensor, name: str) -> int:
    """Return `module.dim`. If it is None, PyTorch infers it from the input's rank and warns."""
    return get_implicit_softmax_dim(name, input.ndim, _WARNING_STACK_LEVEL) if module.dim is None else module.dim


class Softmax(torch.nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, _get_dim(self, input, "softmax"))


class LogSoftmax(torch.nn.LogSoftmax):
    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, _get_dim(self, input, "log_softmax"))


class Linear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class LayerNorm(torch.nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    def forward(self, input: Tensor) -> Tensor:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(input, target, **get_loss_options(self))


def get_loss_options(loss: torch.nn.CrossEntropyLoss) -> dict[str, Any]:
    return {name: getattr(loss, name) for name in ("weight", "ignore_index", "reduction", "label_smoothing")}

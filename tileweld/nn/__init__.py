"""Drop-in subclasses of `torch.nn` modules, and fused blocks that are composed of `torch.nn` modules."""

from tileweld.nn.blocks import MLP, GatedMLP, LayerNormLinear, RMSNormLinear
from tileweld.nn.drop_ins import GELU, CrossEntropyLoss, LayerNorm, Linear, LogSoftmax, RMSNorm, Softmax
from tileweld.nn.loss import LinearCrossEntropyLoss

__all__ = [
    "GELU",
    "MLP",
    "CrossEntropyLoss",
    "GatedMLP",
    "LayerNorm",
    "LayerNormLinear",
    "Linear",
    "LinearCrossEntropyLoss",
    "LogSoftmax",
    "RMSNorm",
    "RMSNormLinear",
    "Softmax",
]

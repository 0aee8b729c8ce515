"""Cross-entropy of stored logits, or of a linear layer whose logits are computed in chunks."""

from tileweld.kernels.cross_entropy.chunked import ChunkedLinearLoss
from tileweld.kernels.cross_entropy.options import CrossEntropyOptions
from tileweld.kernels.cross_entropy.reduction import plan_class_weight_statistics, plan_loss_reduction
from tileweld.kernels.cross_entropy.task import CrossEntropyTask, plan_cross_entropy

__all__ = [
    "ChunkedLinearLoss",
    "CrossEntropyOptions",
    "CrossEntropyTask",
    "plan_class_weight_statistics",
    "plan_cross_entropy",
    "plan_loss_reduction",
]

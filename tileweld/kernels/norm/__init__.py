"""LayerNorm and RMSNorm: one family of kernels over the rows of a matrix."""

from tileweld.kernels.norm.rows import RowNorm
from tileweld.kernels.norm.task import NormBackwardTask, NormForwardTask

__all__ = ["NormBackwardTask", "NormForwardTask", "RowNorm"]

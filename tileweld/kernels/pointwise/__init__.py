"""Elementwise operations: activations and their gradients, copies, casts, padding and the split-K reduction."""

from tileweld.kernels.pointwise.kernel import pointwise_kernel
from tileweld.kernels.pointwise.planning import (
    plan_column_sum_reduction,
    plan_copy,
    plan_pointwise,
    plan_reshape,
    plan_scale,
)
from tileweld.kernels.pointwise.task import PointwiseConfig, PointwiseTask

__all__ = [
    "PointwiseConfig",
    "PointwiseTask",
    "plan_column_sum_reduction",
    "plan_copy",
    "plan_pointwise",
    "plan_reshape",
    "plan_scale",
    "pointwise_kernel",
]

"""Softmax and log-softmax, forward and backward."""

from tileweld.kernels.softmax.task import SoftmaxTask, plan_softmax

__all__ = ["SoftmaxTask", "plan_softmax"]

"""PyTorch's softmax backward, which only private ATen ops expose."""

import torch
from torch import Tensor


def compute_softmax_backward(grad_output: Tensor, output: Tensor, dim: int, log: bool) -> Tensor:
    """Return the gradient of the logits, given the `output` of softmax or, with `log`, of log-softmax."""
    backward = torch.ops.aten._log_softmax_backward_data if log else torch.ops.aten._softmax_backward_data
    return backward(grad_output, output, dim, output.dtype)

"""PyTorch's private allocation, stream and device functions. Inductor's generated code calls the same ones."""

from collections.abc import Callable
from typing import Any

import torch

_guards: Any = torch._C._dynamo.guards

# These bypass the dispatcher, and allocate on the current device.
empty_strided_cpu = _guards._empty_strided_cpu
empty_strided_cuda = _guards._empty_strided_cuda
reinterpret_tensor = _guards._reinterpret_tensor  # (tensor, shape, strides, additional offset in elements)

exchange_device = torch.cuda._exchange_device
maybe_exchange_device = torch.cuda._maybe_exchange_device  # does not create a CUDA context
enqueue_sleep = torch.cuda._sleep  # takes GPU clock cycles


def get_raw_stream_getter() -> Callable[[int], int]:
    """Return the function from a device index to its current stream's handle. CPU builds of PyTorch have none."""
    return torch._C._cuda_getCurrentRawStream

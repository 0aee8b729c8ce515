"""torch.compile's tensor guards, used outside the compiler."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def make_tensor_guard(tensors: Iterable[Tensor]) -> Callable[..., bool]:
    """Return a function that checks whether its arguments have the same metadata as `tensors`.

    One native call compares types, dtypes, devices, shapes, strides, `requires_grad` and dispatch keys. The keys
    include thread-local state: autocast, dispatch modes, torch.func and tracing. A nested tensor aborts the process.
    """
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[call-arg]

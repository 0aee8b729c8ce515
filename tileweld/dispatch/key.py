"""The dispatch key: the properties of a call that select its cached runner."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from tileweld.compat.dispatch_state import (
    FORWARD_AD_LEVEL,
    are_deterministic_algorithms_enabled,
    are_functorch_transforms_active,
    get_dispatch_mode_count,
    get_fp32_precision,
    is_any_autocast_enabled,
    is_jit_tracing,
)

type Sizes = tuple[int, ...]  # each tensor's shape, followed by its strides
type DispatchKey = tuple[tuple[Any, ...], Sizes]  # the signature, which is everything but the sizes, and the sizes

BASE_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
_FORWARD_AD_STATE = vars(forward_ad)


def get_dispatch_key(tensors: Sequence[Tensor | None], options: Any, uses_gemm: bool) -> DispatchKey | None:
    """Return everything that a plan depends on, or None if kernels cannot be launched on the tensors' memory."""
    if (
        get_dispatch_mode_count()
        or are_functorch_transforms_active()
        or is_jit_tracing()
        or _FORWARD_AD_STATE[FORWARD_AD_LEVEL] >= 0
    ):
        return None
    sizes: list[int] = []
    signature = [
        options,
        is_grad_enabled(),
        are_deterministic_algorithms_enabled(),
        uses_gemm and get_fp32_precision("cuda", "matmul"),
    ]
    try:
        for tensor in tensors:
            if tensor is None:
                signature.append(None)
            elif type(tensor) in BASE_TENSOR_TYPES and (address := tensor.data_ptr()) and not tensor.is_neg():
                sizes += (shape := tensor.shape)
                sizes += tensor.stride()
                signature += len(shape), tensor.dtype, tensor.device, address & 15
                signature += tensor.requires_grad, tensor.is_inference()
            else:
                return None
    except RuntimeError:  # a sparse, nested or batched tensor has no data pointer or strides
        return None
    if is_any_autocast_enabled():
        signature.append(get_autocast_dtype(tensors[0]))
    return tuple(signature), tuple(sizes)


def get_autocast_dtype(tensor: Any) -> torch.dtype | None:
    """Return the autocast dtype of `tensor`'s device, or None if autocast is disabled there."""
    device_type = tensor.device.type if isinstance(tensor, Tensor) else None
    if device_type in ("cuda", "cpu") and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None

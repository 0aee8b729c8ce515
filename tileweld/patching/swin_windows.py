"""Swin's cyclic shift and window partition, and their inverse."""

import functools
from typing import Any

import torch
from torch import Tensor

from tileweld.compat.dispatch_state import are_functorch_transforms_active
from tileweld.dispatch.key import get_dispatch_key

type Pair = tuple[int, int]


def partition_windows(images: Tensor, window: Pair, shift: Pair) -> Tensor:
    """Shift and partition [batch, height, width, channels] into [windows, tokens, channels]."""
    channels = images.shape[-1]
    if any(shift) and _can_gather(images):
        permutation, inverse = _get_permutations(images.shape[:3], window, shift, images.device)
        rows = _PermuteRows.apply(images.reshape(-1, channels), permutation, inverse)
    else:
        rows = _shift_and_split(images, window, shift)
    return rows.reshape(-1, window[0] * window[1], channels)


def merge_windows(windows: Tensor, shape: torch.Size, window: Pair, shift: Pair) -> Tensor:
    """Invert `partition_windows` for images of the given `shape`."""
    (batch, height, width, channels), (window_height, window_width) = shape, window
    if any(shift) and _can_gather(windows):
        permutation, inverse = _get_permutations(shape[:3], window, shift, windows.device)
        return _PermuteRows.apply(windows.reshape(-1, channels), inverse, permutation).view(shape)
    split_shape = batch, height // window_height, width // window_width, window_height, window_width, channels
    images = windows.reshape(split_shape).transpose(2, 3).reshape(shape)
    return images.roll(shift, (1, 2)) if any(shift) else images


def _shift_and_split(images: Tensor, window: Pair, shift: Pair) -> Tensor:
    (batch, height, width, channels), (window_height, window_width) = images.shape, window
    shifted = images.roll((-shift[0], -shift[1]), (1, 2)) if any(shift) else images
    split_shape = batch, height // window_height, window_height, width // window_width, window_width, channels
    return shifted.reshape(split_shape).transpose(2, 3)


def _can_gather(tensor: Tensor) -> bool:
    """One gather replaces three copies, but its cached indices must not be captured by a trace or a CUDA graph."""
    if torch.compiler.is_compiling() or get_dispatch_key((tensor,), None, False) is None:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


@functools.lru_cache(maxsize=16)
def _get_permutations(grid_shape: torch.Size, window: Pair, shift: Pair, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the row indices in window order, and the inverse. The copy is synchronous, so any stream can use them."""
    indices = torch.arange(grid_shape.numel(), device="cpu").view(*grid_shape, 1)
    permutation = _shift_and_split(indices, window, shift).flatten()
    return permutation.to(device), permutation.argsort().to(device)


class _PermuteRows(torch.autograd.Function):
    """A row gather whose backward is also a gather. That of `index_select` zero-fills and then adds atomically."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, permutation: Tensor, inverse: Tensor) -> Tensor:
        ctx.permutations = inverse, permutation
        return rows.index_select(0, permutation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if are_functorch_transforms_active():
            return grad.index_select(0, ctx.permutations[0]), None, None
        return _PermuteRows.apply(grad, *ctx.permutations), None, None

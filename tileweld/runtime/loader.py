"""Loads a compiled kernel onto the GPU, with a launcher that takes flat, pre-encoded arguments.

Triton's launcher encodes each TMA descriptor on every call, which costs more than the launch. This launcher's signature
declares encoded descriptors, so that they can be cached by address.

The signature declares every other argument as a 64-bit integer, of which the driver reads as many bytes as the kernel's
parameter has. Triton 3.6 compiles a C launcher per signature, so this lets many kernels share one.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tileweld.compat import triton_launcher
from tileweld.planning.arguments import TmaDescriptor
from tileweld.planning.symbolic import Symbol

_MAX_CACHED_ADDRESSES = 256  # per descriptor of a plan; layers of one shape share the plan
_MAX_SYMBOLIC_DESCRIPTORS = 16384


def get_launcher_types(runtime_arguments: list[Any]) -> tuple[str, ...]:
    """Return the launcher's signature. A TMA descriptor is followed by its shape and strides."""
    types: list[str] = []
    for value in runtime_arguments:
        types += ["nvTmaDesc", *["i64"] * 2 * value.view.ndim] if isinstance(value, TmaDescriptor) else ["i64"]
    return tuple(types)


def load_kernel(kernel: Any, runtime_arguments: list[Any], device_index: int) -> None:
    triton_launcher.load_kernel(kernel, get_launcher_types(runtime_arguments), device_index)


def encode_scalar(value: float) -> int:
    """Return the launcher's integer argument for `value`. A float is passed as its float32 bits."""
    return int.from_bytes(ctypes.c_float(value), "little") if isinstance(value, float) else int(value)


def make_descriptor_encoder(sizes: Sequence[Any], descriptor_format: Any, device_index: int) -> Callable[..., Any]:
    """Return a memoized function that encodes a descriptor whose shape and strides are `sizes`.

    Its arguments are the base address, and the value of each Symbol in `sizes`.
    """
    encode_tensor_map = triton_launcher.make_tensor_map_encoder(descriptor_format)
    constants, ndim = [None if isinstance(size, Symbol) else size for size in sizes], len(sizes) // 2

    def encode_descriptor(address: int, *symbol_values: int) -> Any:
        remaining_values = iter(symbol_values)
        values = tuple([next(remaining_values) if constant is None else constant for constant in constants])
        torch.cuda.set_device(device_index)  # already current, but a new thread has no CUDA context until this call
        return encode_tensor_map(address, values[:ndim], values[ndim:])

    if None in constants:
        return functools.partial(_encode_symbolic_descriptor, encode_descriptor)
    return functools.lru_cache(_MAX_CACHED_ADDRESSES)(encode_descriptor)


@functools.lru_cache(_MAX_SYMBOLIC_DESCRIPTORS)
def _encode_symbolic_descriptor(encode_descriptor: Callable[..., Any], *arguments: int) -> Any:
    """All plans share this cache, since changing shapes would fill a separate one for each descriptor."""
    return encode_descriptor(*arguments)

"""Runs kernels in Triton's interpreter, with corrections that make its results match a GPU's.

The interpreter stores bfloat16 as raw 16-bit integers: it truncates on conversion and multiplies the integers in
`tl.dot`. Tileweld's kernels only convert bfloat16 or pass it to `tl.dot`, so those two operations are patched.
"""

import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tileweld.compat.triton_interpreter_caches import Patch, make_cache_patches

_NUMPY_SCALAR_TYPES = {"fp32": np.float32, "i32": np.int32, "i64": np.int64}
_interpreter_lock = threading.Lock()  # the interpreter patches `tl` for the whole process


def is_interpreted_function(kernel: Any) -> bool:
    return isinstance(kernel, interpreter.InterpretedFunction)


def make_scalar(bits: int, type_name: str) -> Any:
    """Return a scalar or pointer of type `type_name` from the low bytes of `bits`, as the CUDA driver would."""
    dtype = _parse_type(type_name)
    data: Any = np.array([bits], np.int64).view(_NUMPY_SCALAR_TYPES.get(type_name, np.uint64))[:1]
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def run_grid(kernel: Any, grid: tuple[int, int, int], arguments: Sequence[Any]) -> None:
    builder = interpreter.interpreter_builder
    with _interpreter_lock, _patch_language():
        run_program = kernel.rewrite()
        builder.set_grid_dim(*grid)
        for program_id in np.ndindex(*grid):
            builder.set_grid_idx(*program_id)
            run_program(*arguments)


@functools.cache
def _parse_type(name: str) -> Any:
    return tl.str_to_ty(name, None)


@contextmanager
def _patch_language() -> Iterator[None]:
    scope = interpreter._LangPatchScope()
    try:
        for patch in _collect_patches():
            scope.set_attr(*patch)
        # NumPy warns about NaN and overflow; a GPU does not.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            yield
    finally:
        scope.restore()


@functools.cache
def _collect_patches() -> list[Patch]:
    """Return Triton's patches of `tl` and Tileweld's. Triton would rebuild its own on every call of a helper."""
    scopes = [interpreter._patch_lang(function) for function in (_upcast_bfloat16, tl.standard.sum.fn)]
    try:
        patches = [
            *((owner, name, getattr(owner, name)) for scope in scopes for owner, name, _ in scope._changes),
            (interpreter, "_patch_lang", lambda function: None),
            *_make_corrections(),
            *make_cache_patches(),
        ]
    finally:
        for scope in reversed(scopes):
            scope.restore()
    return list({(owner, name): (owner, name, value) for owner, name, value in patches}.values())


def _upcast_bfloat16(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


@functools.cache
def _view_address_space(dtype: np.dtype) -> np.ndarray:
    """Return a read-only array whose element i has address i + 1, since NumPy rejects address 0.

    The stride is one byte because CPU tensors can be unaligned, as in a memory-mapped safetensors file.
    """
    interface = {"version": 3, "typestr": dtype.str, "shape": (2**57,), "strides": (1,), "data": (1, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _gather_elements(addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return _view_address_space(dtype)[np.subtract(addresses.view(np.int64), 1, order="C")]


def _make_corrections() -> list[Patch]:
    builder = interpreter.InterpreterBuilder
    original_cast, original_dot = builder.cast_impl, builder.create_dot

    def cast(self: Any, source: Any, dtype: Any) -> Any:
        if dtype.scalar != tl.bfloat16:
            return original_cast(self, _upcast_bfloat16(source), dtype)
        rounded = torch.from_numpy(_upcast_bfloat16(source).data.astype(np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        return original_dot(self, _upcast_bfloat16(a), _upcast_bfloat16(b), *rest)

    def sum_pairwise(self: Any, tile: Any) -> Any:
        """Sum pairwise, as a GPU does. NumPy sums a non-contiguous axis sequentially, with far more rounding error."""
        data = tile.handle.data
        if self.axis is not None:  # the same values, with that axis contiguous in memory
            data = np.ascontiguousarray(data.swapaxes(self.axis, -1)).swapaxes(self.axis, -1)
        return self.to_tensor(np.sum(data, self.axis, keepdims=self.keep_dims), tile.dtype)

    # Triton's loads and stores are slow per element, even for masked ones, so these process only the active ones.
    # A mask made from a scalar comparison can hold integers, which Triton 3.9 rejects.
    def load(self: Any, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        dtype, active = pointers.get_element_ty(), mask.data.astype(bool, copy=False)
        numpy_dtype = interpreter._get_np_dtype(dtype)
        if active.all():
            return interpreter.TensorHandle(_gather_elements(pointers.data, numpy_dtype), dtype)
        result = np.zeros(active.shape, numpy_dtype) if other is None else other.data.astype(numpy_dtype, order="C")
        result[active] = _gather_elements(pointers.data[active], numpy_dtype)
        return interpreter.TensorHandle(result, dtype)

    def store(self: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> None:
        active = mask.data.astype(bool, copy=False)
        interpreter._interpreter.store(pointers.data[active], value.data[active], active[active])

    def device_assert(condition: Any, message: str) -> None:
        if not condition.handle.data.all():
            raise IndexError(message)

    return [
        (builder, "cast_impl", cast),
        (builder, "create_dot", dot),
        (interpreter.ReduceOps, "sum", sum_pairwise),
        (builder, "create_masked_load", load),
        (builder, "create_masked_store", store),
        (tl, "device_assert", device_assert),  # the interpreter would skip it
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),  # Triton 3.6 with numpy 2.4
    ]

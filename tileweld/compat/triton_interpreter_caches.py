"""Patches that speed up Triton's interpreter without changing its results.

The interpreter spends most of its time on type inference, which it repeats for every operation. With these patches it
checks each combination of operand types once, and later operations on those types call NumPy directly.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

# (source, destination) element types that Triton converts with one call of `cast_impl`
_DIRECT_CASTS = {("bf16", "fp32"), ("fp16", "fp32"), ("int32", "fp32"), ("fp32", "bf16"), ("fp32", "fp16")}

type Patch = tuple[Any, str, Any]  # owner, attribute name, replacement
type ArrayOperation = Callable[[np.ndarray, np.ndarray], np.ndarray]


def make_cache_patches() -> list[Patch]:
    return [*_make_type_caches(), *_make_cached_conversions(), *_make_cached_operators()]


def _make_type_caches() -> list[Patch]:
    """Memoize what Triton derives from a type. The name of a type includes its shape and element type."""
    init_block_type, init_tensor = tl.block_type.__init__, tl.tensor.__init__
    get_numpy_dtype, compare_dtypes = interpreter._get_np_dtype, tl.dtype.__eq__
    unwrap_recursively = tl.core._unwrap_if_constexpr
    leaf_types = {type(None), bool, int, float, str, tl.tensor, tl.dtype}
    block_attributes: dict[tuple[Any, ...], dict[str, Any]] = {}
    tensor_attributes: dict[str, dict[str, Any]] = {}
    numpy_dtypes: dict[str, np.dtype] = {}

    def init_cached_block_type(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in block_attributes:
            init_block_type(self, element_ty, shape)
            block_attributes[key] = vars(self)
        self.__dict__ = block_attributes[key]

    def init_cached_tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensor_attributes:
            init_tensor(self, None, type)
            tensor_attributes[type.name] = vars(self)
        self.__dict__ = tensor_attributes[type.name].copy()
        self.handle = handle

    def get_cached_numpy_dtype(dtype: Any) -> np.dtype:
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = get_numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    def compare_dtype_names(self: Any, other: Any) -> bool:
        return self.name == other.name if isinstance(other, tl.dtype) else compare_dtypes(self, other)

    def unwrap_constant(value: Any) -> Any:
        return value if type(value) in leaf_types else unwrap_recursively(value)

    builder = interpreter.interpreter_builder
    return [
        (tl.core, "_unwrap_if_constexpr", unwrap_constant),
        (tl.block_type, "__init__", init_cached_block_type),
        (tl.tensor, "__init__", init_cached_tensor),
        (tl.dtype, "__eq__", compare_dtype_names),
        (interpreter, "_get_np_dtype", get_cached_numpy_dtype),
        # Triton computes the overflow checks, and then discards them outside debug mode.
        (builder, "options", dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)),
    ]


def _make_cached_conversions() -> list[Patch]:
    """Memoize constants, and the result types of the casts and broadcasts that most builtins begin with."""
    make_constant, cast, broadcast = (
        TritonSemantic.scalar_constant,
        TritonSemantic.cast,
        TritonSemantic.broadcast_impl_value,
    )
    constants: dict[tuple[str, str], Any] = {}
    cast_types: dict[tuple[str, str], Any] = {}
    broadcast_types: dict[tuple[str, str], list[tuple[Any, tuple[int, ...]]]] = {}

    def get_constant(self: Any, value: Any, dtype: Any) -> Any:
        if type(value) not in (bool, int, float) or dtype is None:
            return make_constant(self, value, dtype)
        key = repr(value), dtype.name
        if key not in constants:
            constants[key] = make_constant(self, value, dtype)
        return constants[key]

    def cast_cached(self: Any, input: Any, dst_ty: Any, fp_downcast_rounding: Any = None) -> Any:
        if fp_downcast_rounding is not None or (input.dtype.name, dst_ty.name) not in _DIRECT_CASTS:
            return cast(self, input, dst_ty, fp_downcast_rounding)
        key = input.type.name, dst_ty.name
        if key not in cast_types:
            cast_types[key] = cast(self, input, dst_ty).type
        return tl.tensor(self.builder.cast_impl(input.handle, dst_ty), cast_types[key])

    def expand(operand: Any, result_type: Any, shape: tuple[int, ...]) -> Any:
        if operand.type.name == result_type.name:
            return operand
        data = np.empty(shape, operand.handle.data.dtype)
        data[...] = operand.handle.data
        return tl.tensor(interpreter.TensorHandle(data, operand.handle.dtype), result_type)

    def broadcast_cached(self: Any, lhs: Any, rhs: Any) -> tuple[Any, Any]:
        key = lhs.type.name, rhs.type.name
        if key not in broadcast_types:
            broadcast_types[key] = [(result.type, result.handle.data.shape) for result in broadcast(self, lhs, rhs)]
        lhs_result, rhs_result = broadcast_types[key]
        return expand(lhs, *lhs_result), expand(rhs, *rhs_result)

    return [
        (TritonSemantic, "scalar_constant", get_constant),
        (TritonSemantic, "cast", cast_cached),
        (TritonSemantic, "broadcast_impl_value", broadcast_cached),
    ]


def _divide_toward_zero(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    return (dividend - np.fmod(dividend, divisor)) // divisor


_INTEGERS = ("int32", "int64")
_NUMBERS = (*_INTEGERS, "fp32")
# Each operator's NumPy equivalent, and the element types on which the two are identical.
_OPERATORS: dict[str, tuple[ArrayOperation, tuple[str, ...]]] = {
    "add": (np.add, _NUMBERS),
    "sub": (np.subtract, _NUMBERS),
    "mul": (np.multiply, _NUMBERS),
    "truediv": (np.divide, ("fp32",)),
    "floordiv": (_divide_toward_zero, _INTEGERS),
    "mod": (np.fmod, _INTEGERS),
    "and": (np.bitwise_and, ("int1", *_INTEGERS)),
    "or": (np.bitwise_or, ("int1", *_INTEGERS)),
    "lt": (np.less, _NUMBERS),
    "le": (np.less_equal, _NUMBERS),
    "gt": (np.greater, _NUMBERS),
    "ge": (np.greater_equal, _NUMBERS),
    "eq": (np.equal, _NUMBERS),
    "ne": (np.not_equal, _NUMBERS),
}


def _make_cached_operators() -> Iterator[Patch]:
    for name in _OPERATORS:
        yield tl.tensor, f"__{name}__", _make_cached_operator(name, is_reflected=False)
    yield tl.tensor, "__radd__", _make_cached_operator("add", is_reflected=False)  # commutative, for pointers too
    for name in ("sub", "mul", "truediv"):
        yield tl.tensor, f"__r{name}__", _make_cached_operator(name, is_reflected=True)
    yield tl.tensor, "__getitem__", _make_cached_indexing()


def _make_cached_operator(name: str, is_reflected: bool) -> Callable[..., Any]:
    """Return a method of `tl.tensor` that gets result types, and type errors, from Triton's on a cache miss."""
    original = getattr(tl.tensor, f"__r{name}__" if is_reflected else f"__{name}__")
    cache: dict[tuple[str, str], tuple[ArrayOperation | None, Any, Any]] = {}

    def apply_operator(self: Any, other: Any, _semantic: Any = None) -> Any:
        value = other.value if type(other) is tl.constexpr else other
        if type(value) is tl.tensor:
            key = self.type.name, value.type.name
        elif type(value) in (int, float):
            key = self.type.name, repr(value)  # which, unlike equality, separates 0, 0.0 and -0.0
        else:
            return original(self, other)
        if key not in cache:
            result_type = original(self, other).type
            cache[key] = *_select_array_operation(name, self.dtype, value), result_type
        operation, constant, result_type = cache[key]
        if operation is None:
            return original(self, other)
        operand = value.handle.data if constant is None else constant
        data = operation(operand, self.handle.data) if is_reflected else operation(self.handle.data, operand)
        return tl.tensor(interpreter.TensorHandle(data, result_type.scalar), result_type)

    return apply_operator


def _select_array_operation(name: str, dtype: Any, other: Any) -> tuple[ArrayOperation | None, Any]:
    """Return the equivalent of operator `name`, if there is one, and `other` as an array, if it is a constant."""
    operation, element_types = _OPERATORS[name]
    semantic = TritonSemantic(interpreter.interpreter_builder)
    operand = semantic.to_tensor(other)
    if name == "add" and dtype.is_ptr() and operand.dtype.name in _INTEGERS:
        itemsize = max(1, dtype.element_ty.primitive_bitwidth // 8)
        constant = None if operand is other else operand.handle.data
        return lambda pointers, offsets: pointers + itemsize * offsets.astype(np.uint64), constant
    if dtype.name in element_types:
        if operand is other:
            return (operation if other.dtype == dtype else None), None
        if operand.dtype == dtype or (operand.dtype == tl.int32 and dtype != tl.int1):
            return operation, semantic.scalar_constant(other, dtype).handle.data
    return None, None


def _make_cached_indexing() -> Callable[..., Any]:
    """Return `tl.tensor.__getitem__`, which can only insert axes of size 1."""
    original = tl.tensor.__getitem__
    cache: dict[tuple[str, str], tuple[tuple[int, ...], Any]] = {}

    def insert_axes(self: Any, slices: Any, _semantic: Any = None) -> Any:
        key = self.type.name, repr(slices)
        if key not in cache:
            result = original(self, slices)
            cache[key] = result.handle.data.shape, result.type
        shape, result_type = cache[key]
        return tl.tensor(interpreter.TensorHandle(self.handle.data.reshape(shape), self.handle.dtype), result_type)

    return insert_axes

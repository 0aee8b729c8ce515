"""The interpreter's cached operators return what Triton's own implementations do."""

import itertools
import operator

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

import tileweld as tw
from tileweld.compat import triton_interpreter, triton_interpreter_caches

pytestmark = pytest.mark.cpu

ELEMENT_TYPES = [tl.int1, tl.int32, tl.int64, tl.uint32, tl.float16, tl.float32, tl.pointer_type(tl.float16)]
CONSTANTS = [True, 0, 3, -7, 2**31, 0.0, -0.0, 0.1, 1e-40, float("nan"), tl.constexpr(5)]


def make_tensor(dtype, shape):
    values = [-7.5, float("nan"), 0, 3] if dtype.is_floating() else [-7, 2**31 - 1, 0, 3]
    data = np.resize(values, shape or 1).astype(interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(shape)) if shape else dtype)


def describe_result(function, lhs, rhs):
    """Return the type and bytes of the result, or the class of the exception."""
    try:
        with np.errstate(all="ignore"):
            result = function(lhs, rhs)
    except Exception as error:
        return type(error)
    data = result.handle.data
    return result.type.name, data.shape, data.dtype, data.tobytes()


@pytest.mark.parametrize("name", triton_interpreter_caches._OPERATORS)
def test_cached_operator_matches_triton(name):
    function = getattr(operator, f"__{name}__")
    tensors = [make_tensor(dtype, shape) for dtype in ELEMENT_TYPES for shape in ((), (4,), (4, 1), (2,))]
    pairs = [
        *itertools.product(tensors, repeat=2),
        *itertools.product(tensors, CONSTANTS),
        *itertools.product(CONSTANTS[:-1], tensors),
    ]
    scope = interpreter._patch_lang(make_tensor)
    try:
        expected = [describe_result(function, *pair) for pair in pairs]
    finally:
        scope.restore()
    assert any(isinstance(result, tuple) for result in expected)
    with triton_interpreter._patch_language():
        for _ in ("cache miss", "cache hit"):
            assert [describe_result(function, *pair) for pair in pairs] == expected


def test_patches_are_removed_after_an_exception():
    patches = triton_interpreter._collect_patches()
    expected = [getattr(owner, name, None) for owner, name, _ in patches]
    with pytest.raises(IndexError), triton_interpreter._patch_language():
        raise IndexError
    assert [getattr(owner, name, None) for owner, name, _ in patches] == expected


def test_load_from_address_not_aligned_to_element_size():
    aligned = torch.randn(64)
    unaligned = torch.frombuffer(bytearray(aligned.nbytes + 1), dtype=aligned.dtype, offset=1).copy_(aligned)
    assert unaligned.data_ptr() % aligned.itemsize
    torch.testing.assert_close(tw.gelu(unaligned), tw.gelu(aligned), rtol=0, atol=0)

"""Tests specific to `tw.gelu`. The rules that all operators share are in tests/contract."""

import functools

import pytest
import torch
import torch.nn.functional as F

import tileweld as tw
from tests.cases import DEVICE
from tests.checks import assert_accurate, evaluate, make_random


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gelu_is_accurate_for_every_16_bit_value(dtype, approximate):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=DEVICE).view(dtype)
    x = x[x.abs() < 1e18]  # for larger values x³ overflows, in PyTorch too
    grads = [torch.ones_like(x)]
    actual = evaluate(functools.partial(tw.gelu, approximate=approximate), [x], grads)
    expected = evaluate(functools.partial(F.gelu, approximate=approximate), [x.double()], grads)
    # The tolerance per element is 0.6 eps, plus the absolute error of 1 + erf in float32.
    for actual_value, expected_value, atol in zip(actual, expected, (3e-7, 1e-5), strict=True):
        torch.testing.assert_close(actual_value.double(), expected_value, rtol=0.6 * torch.finfo(dtype).eps, atol=atol)


def test_gelu_preserves_channels_last():
    x = make_random(2, 8, 5, 6).contiguous(memory_format=torch.channels_last)
    result, gradient = assert_accurate(tw.gelu, F.gelu, [x])
    assert result.stride() == gradient.stride() == x.stride()


@pytest.mark.parametrize("shape", [(), (1,), (5,), (2**20 + 11,), (2, 3, 4, 5, 6)])
def test_gelu_supports_any_rank(shape):
    assert_accurate(tw.gelu, F.gelu, [make_random(*shape)])

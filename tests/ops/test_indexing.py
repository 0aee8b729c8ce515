"""Operators on tensors whose element offsets need 64 bits."""

import pytest
import torch
import torch.nn.functional as F

import tileweld as tw
from tests.cases import CASES_BY_NAME, DEVICE
from tests.checks import assert_accurate, make_random
from tileweld.runtime import compiler


@pytest.mark.parametrize("name", CASES_BY_NAME)
def test_operator_is_accurate_with_64_bit_indexing(name, monkeypatch):
    monkeypatch.setattr(compiler, "MIN_INT64_INDEX", 0)
    case = CASES_BY_NAME[name]
    sizes = {"b": 1, "m": 1024, "k": 1024, "n": 1024} if DEVICE == "cuda" else {}
    assert_accurate(case.function, case.reference, case.make_inputs(torch.bfloat16, **sizes))


@pytest.mark.gpu
def test_operators_support_more_than_2_to_the_31_elements():
    row_count, width = 2**21 + 64, 1024
    x, weight = (
        torch.empty(row_count, width, dtype=torch.bfloat16, device=DEVICE).normal_(),
        make_random(width, width) / 32,
    )
    for function, reference in (
        (tw.gelu, F.gelu),
        (tw.softmax, lambda x: torch.softmax(x, -1)),
        (lambda x: tw.layer_norm(x, [width]), lambda x: F.layer_norm(x, [width])),
        (lambda x: tw.linear(x, weight), lambda x: F.linear(x, weight)),
    ):
        torch.testing.assert_close(function(x)[-128:], reference(x[-128:]), rtol=2e-2, atol=1e-5)

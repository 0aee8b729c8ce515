"""Tests specific to `tw.linear`. The rules that all operators share are in tests/contract."""

import pytest
import torch
import torch.nn.functional as F

import tileweld as tw
from tests.cases import ACTIVATIONS, CASES_BY_NAME
from tests.checks import assert_accurate, get_saved_bytes, make_random


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("has_residual", [False, True])
def test_linear_matches_reference_for_every_fusion(activation, has_norm, has_residual):
    def run_tileweld(x, weight, bias, residual):
        norm = tw.Norm.layer(None) if has_norm else None
        return tw.linear(x, weight, bias, norm=norm, activation=activation, residual=residual if has_residual else None)

    def run_reference(x, weight, bias, residual):
        out = ACTIVATIONS[activation](F.linear(F.layer_norm(x, x.shape[-1:]) if has_norm else x, weight, bias))
        return out + residual if has_residual else out

    tensors = [make_random(*shape, dtype=torch.float16) for shape in ((21, 40), (24, 40), (24,), (21, 24))]
    assert_accurate(run_tileweld, run_reference, tensors, grad_indices=range(3 + has_residual))


def test_linear_rejects_unknown_activation():
    with pytest.raises(ValueError, match="activation must be None or one of gelu"):
        tw.linear(make_random(2, 4), make_random(3, 4), activation="swish")


def test_layer_norm_linear_saves_only_the_statistics():
    row_count = 64
    tensors = CASES_BY_NAME["layer_norm_linear"].make_inputs(torch.bfloat16, b=1, m=row_count, k=264, n=512)
    assert get_saved_bytes(tw.layer_norm_linear, tensors) == 2 * 4 * row_count


def test_linear_with_frozen_weight_does_not_save_its_input():
    x, weight = make_random(1, 64, 264, dtype=torch.bfloat16), make_random(512, 264, dtype=torch.bfloat16)
    assert get_saved_bytes(lambda x: tw.linear(x * 2, weight), [x]) == weight.nbytes

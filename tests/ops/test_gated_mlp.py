"""Tests specific to `tw.gated_mlp`. The rules that all operators share are in tests/contract."""

import functools

import pytest
import torch
import torch.nn.functional as F

import tileweld as tw
from tests.cases import ACTIVATIONS, CASES_BY_NAME
from tests.checks import assert_accurate, get_saved_bytes, list_kernel_names


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_mlp_matches_reference_for_every_activation(activation):
    activate, inputs = ACTIVATIONS[activation], CASES_BY_NAME["gated_mlp"].make_inputs(torch.bfloat16)[:4]
    assert_accurate(
        lambda *tensors: tw.gated_mlp(*tensors[:4], activation=activation, residual=tensors[4]),
        lambda x, gate, up, down, residual: F.linear(activate(F.linear(x, gate)) * F.linear(x, up), down) + residual,
        [*inputs, torch.randn_like(inputs[0])],
    )


def test_gated_mlp_computes_gate_and_up_in_one_launch_and_saves_only_them():
    tensors = CASES_BY_NAME["gated_mlp"].make_inputs(torch.bfloat16)[:4]
    assert list_kernel_names(tw.gated_mlp, *tensors) == ["gemm_kernel", "gemm_kernel"]
    assert get_saved_bytes(tw.gated_mlp, tensors) == 2 * (2 * 19 * 56) * 2
    assert get_saved_bytes(functools.partial(tw.gated_mlp, recompute=True), tensors) == 0

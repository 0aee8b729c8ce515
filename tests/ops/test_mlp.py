"""Tests specific to `tw.mlp`. The rules that all operators share are in tests/contract."""

import pytest
import torch
import torch.nn.functional as F

import tileweld as tw
from tests.cases import ACTIVATIONS, CASES_BY_NAME
from tests.checks import assert_accurate, get_saved_bytes, make_random
from tests.offline import make_offline_plans
from tileweld.hardware.properties import ARCHITECTURES
from tileweld.kernels import fused_mlp


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("in_features", [40, 264])
def test_mlp_matches_reference_without_norm_or_biases(activation, in_features):
    tensors = [
        make_random(21, in_features),
        make_random(24, in_features) / 16,
        make_random(48, 24) / 4,
        make_random(21, 48),
    ]
    assert_accurate(
        lambda x, w1, w2, residual: tw.mlp(x, w1, None, w2, None, activation=activation, residual=residual),
        lambda x, w1, w2, residual: F.linear(ACTIVATIONS[activation](F.linear(x, w1)), w2) + residual,
        [tensor.half() for tensor in tensors],
    )


@pytest.mark.parametrize(
    ("case_name", "in_features", "saves_preactivation"),
    [("mlp", 264, True), ("mlp_recomputed", 264, False), ("mlp", 96, False)],
)
def test_mlp_saves_the_statistics_and_at_most_the_preactivation(case_name, in_features, saves_preactivation):
    row_count, hidden_size, case = 64, 512, CASES_BY_NAME[case_name]
    tensors = case.make_inputs(torch.bfloat16, b=1, m=row_count, k=in_features, n=hidden_size)
    statistics_bytes, preactivation_bytes = 2 * 4 * row_count, 2 * row_count * hidden_size
    assert get_saved_bytes(case.function, tensors) == statistics_bytes + saves_preactivation * preactivation_bytes


@pytest.mark.parametrize("in_features", [128, 192, 256])
def test_mlp_forward_is_one_kernel_up_to_256_features(in_features):
    sizes = {"b": 1, "m": 65536, "k": in_features, "n": 4 * in_features}
    for plan in make_offline_plans(CASES_BY_NAME["mlp"], ARCHITECTURES["sm_90"], **sizes)[:2]:
        assert [launch.kernel.fn.__name__ for launch in plan.launches] == ["back_to_back_sm90_kernel"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("in_features", "out_features", "is_residual_separate"),
    [(96, 96, True), (200, 200, False), (256, 72, True), (72, 256, True)],
)
@pytest.mark.parametrize("has_norm", [False, True])
def test_single_kernel_mlp_adds_a_separate_residual_or_its_input(
    in_features, out_features, is_residual_separate, has_norm, monkeypatch
):
    def run_tileweld(x, weight1, weight2, residual):
        norm = tw.Norm.layer(None) if has_norm else None
        return tw.mlp(x, weight1, None, weight2, None, norm=norm, residual=residual if is_residual_separate else x)

    def run_reference(x, weight1, weight2, residual):
        hidden = F.gelu(F.linear(F.layer_norm(x, [in_features]) if has_norm else x, weight1))
        return F.linear(hidden, weight2) + (residual if is_residual_separate else x)

    monkeypatch.setattr(
        fused_mlp.FusedMlpForward, "get_strategies", lambda task: {"single_kernel": task.plan_single_kernel}
    )
    tensors = [
        make_random(40001, in_features),
        make_random(328, in_features) / 16,
        make_random(out_features, 328) / 16,
        make_random(40001, out_features),
    ]
    assert_accurate(run_tileweld, run_reference, tensors, grad_indices=[])

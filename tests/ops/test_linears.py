"""Tests specific to `tw.linears`. The rules that all operators share are in tests/contract."""

import pytest
import torch.nn.functional as F

import tileweld as tw
from tests.checks import OpRecorder, assert_accurate, assert_identical, list_kernel_names, make_leaves, make_random
from tileweld.ops.linears import linears_and_input


@pytest.mark.parametrize("layer_count", [1, 2, 3, 4])
def test_linears_uses_one_launch_for_up_to_three_layers(layer_count):
    x, *weights = make_random(9, 40), *(make_random(8 * (index + 1), 40) for index in range(layer_count))
    assert_accurate(
        lambda x, *weights: tw.linears(x, weights),
        lambda x, *weights: tuple(F.linear(x, w) for w in weights),
        [x, *weights],
    )
    assert len(list_kernel_names(tw.linears, x, weights)) == 1 + layer_count // 4


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("used_outputs", [slice(0, 3), slice(1, 3), slice(2, 3), slice(0, 2)], ids=str)
def test_linears_and_input_adds_the_residual_gradient_in_one_autograd_node(has_norm, used_outputs):
    def run_tileweld(x, weight0, weight1, norm_weight):
        return linears_and_input(x, [weight0, weight1], [None, None], tw.Norm.rms(norm_weight) if has_norm else None)[
            used_outputs
        ]

    def run_reference(x, weight0, weight1, norm_weight):
        normalized = F.rms_norm(x, [40], norm_weight, 1e-6) if has_norm else x
        return (F.linear(normalized, weight0), F.linear(normalized, weight1), x * 1)[used_outputs]

    tensors = [make_random(2, 19, 40), make_random(56, 40), make_random(24, 40), make_random(40)]
    assert_accurate(run_tileweld, run_reference, tensors, grad_indices=[0])
    inputs = make_leaves(tensors)
    assert len({result.grad_fn for result in run_tileweld(*inputs)}) == 1
    with OpRecorder():
        assert_identical(run_tileweld(*inputs), run_tileweld(*tensors))


def test_linears_rejects_empty_weights_and_mismatched_biases():
    x, weight = make_random(2, 4), make_random(3, 4)
    with pytest.raises(ValueError, match="weights must not be empty"):
        tw.linears(x, [])
    with pytest.raises(ValueError, match=r"len\(biases\)=1 and len\(weights\)=2"):
        tw.linears(x, [weight, weight], [None])

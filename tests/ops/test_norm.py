"""Tests specific to the norms. The rules that all operators share are in tests/contract."""

import pytest
import torch
import torch.nn.functional as F

import tileweld as tw
from tests.cases import CASES_BY_NAME, DEVICE, DTYPES
from tests.checks import assert_accurate, list_kernel_names, make_random


@pytest.mark.parametrize("parameter_indices", [(), (0,), (1,), (0, 1)])
def test_layer_norm_supports_two_dims_and_optional_parameters(parameter_indices):
    def bind_arguments(function):
        def apply_norm(x, *parameters):
            by_index = dict(zip(parameter_indices, parameters, strict=True))
            return function(x, [5, 12], by_index.get(0), by_index.get(1), 1e-3)

        return apply_norm

    assert_accurate(
        bind_arguments(tw.layer_norm),
        bind_arguments(F.layer_norm),
        [make_random(3, 7, 5, 12), *(make_random(5, 12) for _ in parameter_indices)],
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_rms_norm_default_eps_matches_pytorch(dtype):
    x = make_random(5, 40, dtype=dtype) * 1e-3
    torch.testing.assert_close(tw.rms_norm(x, [40]), F.rms_norm(x, [40]))


@pytest.mark.parametrize("name", ["layer_norm", "add_norm", "linears", "mlp"])
@pytest.mark.parametrize("width", [96, 1000])
def test_norm_does_not_copy_short_transposed_rows(name, width):
    case = CASES_BY_NAME[name]
    x, *other_inputs = case.make_inputs(torch.bfloat16, b=1, m=4000 if DEVICE == "cuda" else 72, k=width)
    tensors = [x.mT.contiguous().mT, *other_inputs]
    assert_accurate(case.function, case.reference, tensors)
    assert "pointwise_kernel" not in list_kernel_names(case.function, *tensors)

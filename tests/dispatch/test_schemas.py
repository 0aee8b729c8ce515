"""Saved torch.export programs call the registered ops, so their arguments must keep their names and order."""

import pytest
import torch

import tileweld  # noqa: F401 (registers the ops)

_ARGUMENT_NAMES = {
    "add_norm": "input residual weight bias kind eps weight_offset",
    "cross_entropy": "input target weight ignore_index reduction label_smoothing softcap dtype",
    "gated_activation": "gate up activation",
    "gated_mlp": (
        "input gate up down residual norm_weight norm_bias norm_kind eps weight_offset activation adds_input recompute"
    ),
    "gelu": "input bias approximate",
    "linear": "input weight bias residual norm_weight norm_bias norm_kind eps weight_offset activation",
    "linear_cross_entropy": (
        "input linear_weight linear_bias target weight ignore_index reduction label_smoothing softcap "
        "working_bytes trained"
    ),
    "linears": (
        "input weight0 weight1 weight2 bias0 bias1 bias2 norm_weight norm_bias norm_kind eps weight_offset passes_input"
    ),
    "matmul": "input other",
    "mlp": (
        "input weight1 bias1 weight2 bias2 residual norm_weight norm_bias norm_kind eps weight_offset "
        "activation adds_input recompute"
    ),
    "norm": "input weight bias normalized_shape kind eps weight_offset",
    "rope": "q k cos sin",
    "softmax": "input mask dim dtype scale causal log",
}


def get_argument_names(op_name):
    return [argument.name for argument in getattr(torch.ops.tileweld, op_name).default._schema.arguments]


@pytest.mark.parametrize("op_name", _ARGUMENT_NAMES)
def test_schema_argument_order_is_stable(op_name):
    expected = [*_ARGUMENT_NAMES[op_name].split(), "autocast"]
    assert get_argument_names(op_name) == [*expected, "training", "source_hash"]
    assert get_argument_names(f"{op_name}_backward") == [*expected, "grads", "kept", "wanted", "source_hash"]


def test_decode_attention_declares_its_writes():
    arguments = torch.ops.tileweld.decode_attention.default._schema.arguments
    assert [argument.name for argument in arguments if argument.is_write] == ["k_cache", "v_cache"]

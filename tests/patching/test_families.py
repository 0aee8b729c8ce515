"""Every family matches the original outputs and gradients, and runs kernels for what the report lists as fused."""

import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode

import tileweld as tw
from tests.patching.compare import (
    assert_close,
    assert_matches,
    build_model_pair,
    count_kernel_calls,
    needs_torchscript,
    run_step,
)
from tests.patching.models import BATCH, DEVICE, FAMILIES, LENGTH, NUM_HEADS, WIDTH, build_model, make_inputs
from tileweld.dispatch import records
from tileweld.patching.fusions import add_residual
from tileweld.patching.swin_windows import merge_windows, partition_windows

_ENCODER_CALLS = {"linears": 1, "linear": 2, "mlp": 1, "norm": 4}
_VIT_CALLS = {"linears": 1, "linear": 2, "mlp": 1, "norm": 1}
_DECODER_CALLS = {"linears": 1, "rope": 1, "linear": 2, "gated_mlp": 1, "norm": 1, "cross_entropy": 1}
# The operator calls of one training step's forward.
EXPECTED_CALLS = {
    "gpt2": {"linears": 1, "linear": 2, "mlp": 1, "norm": 1, "cross_entropy": 1},
    **dict.fromkeys(("bert", "roberta", "distilbert"), _ENCODER_CALLS),
    **dict.fromkeys(("vit", "timm_vit"), _VIT_CALLS),
    **dict.fromkeys(("llama", "mistral", "qwen2", "gemma"), _DECODER_CALLS),
    **dict.fromkeys(("qwen3", "gemma2"), _DECODER_CALLS | {"norm": 3}),
    "gemma3": _DECODER_CALLS | {"norm": 5},
    "swin": {"linears": 2, "matmul": 4, "softmax": 2, "linear": 3, "mlp": 2, "norm": 2},
    "convnext": {"linear": 1, "mlp": 2, "norm": 5},
    "encoder_layer": {"linears": 1, "linear": 1, "mlp": 1, "norm": 2},
    "sequential": {"mlp": 1},
}
_BERT_DROPOUT = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2}
_TIMM_DROPOUT = {"proj_drop_rate": 0.2, "attn_drop_rate": 0.2}


@pytest.mark.cpu
@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_in_training_and_inference(family):
    patched, original = build_model_pair(family)
    assert tw.patch(patched).skipped == {}
    assert assert_matches(patched, original, make_inputs(family)) == EXPECTED_CALLS[family]
    with torch.no_grad():
        assert assert_matches(patched.eval(), original.eval(), make_inputs(family)).total() == sum(
            EXPECTED_CALLS[family].values()
        )


@pytest.mark.parametrize("family", ["gpt2", "bert", "llama", "swin", "convnext"])
def test_family_matches_in_bfloat16(family):
    """The original runs the same weights in float32, because its bfloat16 reductions can be less accurate."""
    patched, original = build_model_pair(family, torch.bfloat16)
    with count_kernel_calls() as counts:
        actual = run_step(patched, make_inputs(family, torch.bfloat16))
    assert counts == EXPECTED_CALLS[family]
    expected = run_step(original.float(), make_inputs(family))
    assert_close({name: value.float() for name, value in actual.items()}, expected, torch.bfloat16)


@pytest.mark.parametrize(
    ("family", "weight_dtype"),
    [
        ("qwen3", torch.float32),
        *(
            pytest.param(*case, marks=pytest.mark.cpu)
            for case in [(family, torch.float32) for family in ("gpt2", "bert", "gemma3", "swin", "convnext")]
            + [("llama", torch.bfloat16)]
        ),
    ],
)
def test_autocast_returns_original_dtypes(family, weight_dtype):
    autocast = functools.partial(torch.autocast, DEVICE, torch.bfloat16)
    arguments = make_inputs(family)
    if "input_ids" in arguments:
        arguments["output_hidden_states"] = True
    with records.record_calls() as events:
        actual = run_step(build_model_pair(family, weight_dtype)[0], arguments, autocast)
    assert_close(actual, run_step(build_model(family, weight_dtype), arguments, autocast), torch.bfloat16)
    assert {"mlp", "gated_mlp"} & {event.name for event in events if isinstance(event, records.KernelCall)}


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("weight_dtype", "autocast_dtype"), [(torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16)]
)
def test_add_residual_accepts_mixed_16_bit_dtypes_under_cuda_autocast(weight_dtype, autocast_dtype):
    """Uses fake CUDA tensors, because CPU autocast has different rules."""
    from timm.layers import DropPath

    with FakeTensorMode(), torch.autocast("cuda", autocast_dtype, enabled=False):
        torch.set_autocast_enabled("cuda", True)  # the context cannot enable it without a GPU, but restores it
        branch, scale = (torch.empty(4, 8, dtype=dtype, device="cuda") for dtype in (autocast_dtype, weight_dtype))
        assert add_residual(branch, [scale], branch).dtype == torch.float32
        assert add_residual(branch, [DropPath(0.5)], scale).dtype == torch.float32


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("family", "overrides", "expected"),
    [
        ("gpt2", {"resid_pdrop": 0.2, "attn_pdrop": 0.2}, {"linears", "mlp"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "num_hidden_layers": 2}, {"linears", "mlp"}),
        ("gpt2", {"reorder_and_upcast_attn": True, "attn_implementation": "eager"}, {"mlp"}),
        ("gpt2", {"activation_function": "mish"}, {"linears", "linear"}),
        ("bert", _BERT_DROPOUT, {"linears", "mlp"}),
        ("bert", {"chunk_size_feed_forward": 8}, {"linears", "linear"}),
        ("bert", {"hidden_act": "gelu_pytorch_tanh"}, {"mlp"}),
        ("bert", {"hidden_act": "quick_gelu"}, {"mlp"}),
        ("bert", {"hidden_act": "relu2"}, {"mlp"}),
        ("bert", {"hidden_act": "gelu_fast"}, {"mlp", "gelu"}),
        ("distilbert", {"dropout": 0.2, "attention_dropout": 0.2}, {"linears", "mlp"}),
        ("distilbert", {"chunk_size_feed_forward": 8}, {"linears"}),
        ("vit", _BERT_DROPOUT | {"qkv_bias": False}, {"linears", "mlp"}),
        ("llama", {"mlp_bias": True, "attention_bias": True}, {"linears", "gated_activation"}),
        ("llama", {"attention_dropout": 0.2, "hidden_act": "tanh"}, {"linears", "rope"}),
        ("timm_vit", _TIMM_DROPOUT, {"linears", "linear"}),
        ("timm_vit", {"init_values": 0.5, "qk_norm": True, "scale_attn_norm": True}, {"linears", "mlp"}),
        ("timm_vit", {"init_values": 0.5, "patch_size": 1, "depth": 2, "drop_path_rate": 0.5}, {"linears", "mlp"}),
        ("timm_vit", {"scale_mlp_norm": True, "qkv_bias": False}, {"linears", "norm"}),
        ("swin", _TIMM_DROPOUT | {"drop_path_rate": 0.5}, {"linears", "softmax"}),
        ("swin", {"window_size": 3}, {"linears", "softmax", "mlp"}),
        ("swin", {"strict_img_size": False}, {"linears", "softmax", "mlp"}),
        ("convnext", {"drop_path_rate": 0.5}, {"mlp"}),
        ("convnext", {"ls_init_value": None, "use_grn": True}, {"norm"}),
        ("convnext", {"conv_mlp": True}, {"norm"}),
        ("encoder_layer", {"norm_first": True, "activation": "gelu", "batch_first": False}, {"linears", "mlp"}),
        ("encoder_layer", {"bias": False, "activation": torch.tanh}, {"linears", "linear"}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value if isinstance(value, str) else "",
)
def test_family_matches_with_config_overrides(family, overrides, expected):
    """Dropout and drop path draw the same random numbers as in the original model."""
    assert expected <= set(assert_matches(*build_model_pair(family, **overrides), make_inputs(family)))


@pytest.mark.cpu
@pytest.mark.parametrize(("family", "fused_attn"), [("timm_vit", False), ("swin", True)])
def test_timm_attention_matches_with_nondefault_fused_attn(family, fused_attn):
    models = build_model_pair(family)
    for module in (module for model in models for module in model.modules() if hasattr(module, "fused_attn")):
        module.fused_attn = fused_attn
    assert assert_matches(*models, make_inputs(family))["mlp"] == EXPECTED_CALLS[family]["mlp"]


@pytest.mark.cpu
def test_shifted_windows_train_after_inference_mode_and_have_second_derivatives():
    window, shift, images = (2, 3), (1, 2), torch.randn(2, 4, 6, 1, dtype=torch.float64, requires_grad=True)
    with torch.inference_mode():
        windows = partition_windows(images, window, shift)
        assert torch.equal(merge_windows(windows, images.shape, window, shift), images)
    assert torch.equal(windows[0, :, 0], images[0, 1:3, 2:5].flatten())
    assert torch.autograd.gradgradcheck(lambda images: partition_windows(images, window, shift).square(), images)


@pytest.mark.cpu
def test_small_layer_scale_gradients_do_not_underflow_in_float16():
    patched, original = build_model_pair("convnext")
    gradients = []
    for model in (patched, original):
        block = model.stages[0].blocks[0]
        torch.nn.init.constant_(block.gamma, 1e-7)
        torch.manual_seed(0)
        with torch.autocast(DEVICE, torch.float16):
            out = block(torch.randn(2, WIDTH, 16, 16))
        (out.sum() * 2**14).backward()
        gradients.append({"fc1": block.mlp.fc1.weight.grad, "fc2": block.mlp.fc2.weight.grad})
    assert_close(*gradients, torch.float16)


@pytest.mark.cpu
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_cross_attention_matches(family):
    overrides = {"add_cross_attention": True} | ({"is_decoder": True} if family == "bert" else {})
    arguments = make_inputs(family) | {"encoder_hidden_states": torch.randn(BATCH, 5, WIDTH)}
    assert assert_matches(*build_model_pair(family, **overrides), arguments)["linears"] == 1


@pytest.mark.cpu
@pytest.mark.parametrize("family", ["gpt2", "bert", "llama"])
def test_hidden_states_and_attentions_are_recorded(family):
    patched, original = build_model_pair(family, attn_implementation="eager", num_hidden_layers=2)
    arguments = make_inputs(family) | {"output_hidden_states": True, "output_attentions": True}
    counts = assert_matches(patched, original, arguments)
    assert counts["linears"] == counts["mlp"] + counts["gated_mlp"] == 2
    assert counts == assert_matches(
        *build_model_pair(family, attn_implementation="eager", num_hidden_layers=2), make_inputs(family)
    )
    assert tw.patch(patched).skipped == {}
    assert {"hidden_states[2]", "attentions[1]"} <= set(run_step(patched, arguments))


@pytest.mark.cpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_are_recomputed_fused(reentrant):
    models = build_model_pair("llama")
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert assert_matches(*models, make_inputs("llama"))["gated_mlp"] == 2


@pytest.mark.cpu
@pytest.mark.parametrize("family", ["gpt2", "bert", "llama"])
def test_checkpoint_recomputation_is_unaffected_by_later_output_recorders(family):
    gradients = []
    for model in build_model_pair(family):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        (model(**make_inputs(family)).loss + model(**make_inputs(family), output_hidden_states=True).loss).backward()
        gradients.append({f"{name}.grad": value.grad for name, value in model.named_parameters()})
    assert_close(*gradients)


@pytest.mark.cpu
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("family", ["timm_vit", "convnext", "encoder_layer", "sequential"])
def test_empty_batch_matches(family, training):
    (empty,) = (value[:0] for value in make_inputs(family).values())
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(*(model(empty) for model in build_model_pair(family)))


@needs_torchscript
@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["timm_vit", "swin"])
def test_jit_trace_records_original_code(family):
    patched, original = (model.eval() for model in build_model_pair(family))
    images = make_inputs(family)["x"]
    assert torch.equal(torch.jit.trace(patched, images)(images), original(images))


@pytest.mark.cpu
def test_swin_scores_do_not_overflow_in_float16():
    patched, original = (model.layers[0].blocks[0].attn for model in build_model_pair("swin", torch.float16))
    tokens = torch.randn(2, 16, WIDTH, dtype=torch.float16)
    assert_matches(patched, original, {"x": tokens}, torch.float16)
    q, k, _ = original.qkv(110 * tokens).view(2, 16, 3, NUM_HEADS, -1).permute(2, 0, 3, 1, 4)
    assert (q @ k.mT).isinf().any()
    assert all(attention(110 * tokens).isfinite().all() for attention in (original, patched))


_CAUSAL_MASK = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
_PADDING_MASK = torch.arange(LENGTH) >= torch.tensor([[LENGTH], [11]])


@pytest.mark.cpu
@pytest.mark.parametrize(
    "masks",
    [
        {"src_mask": _CAUSAL_MASK, "is_causal": True},
        {"src_key_padding_mask": _PADDING_MASK},
        {"src_mask": _CAUSAL_MASK, "src_key_padding_mask": _PADDING_MASK, "is_causal": True},
        {"src_mask": torch.arange(BATCH * NUM_HEADS * LENGTH**2).view(-1, LENGTH, LENGTH).sin()},
    ],
    ids="-".join,
)
def test_encoder_layer_applies_masks(masks):
    assert (
        assert_matches(*build_model_pair("encoder_layer"), make_inputs("encoder_layer") | masks)
        == EXPECTED_CALLS["encoder_layer"]
    )


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_encoder_layer_falls_back_for_unsupported_inputs():
    patched, original = build_model_pair("encoder_layer", dropout=0.2)
    tokens = make_inputs("encoder_layer")["src"]
    assert "linears" not in assert_matches(patched, original, {"src": tokens[0]})
    with pytest.raises(RuntimeError, match="shape of the 2D attn_mask"):
        patched(tokens, _CAUSAL_MASK[:1])
    encoders = [torch.nn.TransformerEncoder(layer, 1).eval() for layer in (patched, original)]
    with torch.no_grad():  # the encoder converts its input to a nested tensor
        torch.testing.assert_close(*(encoder(tokens, src_key_padding_mask=_PADDING_MASK) for encoder in encoders))

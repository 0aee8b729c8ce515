"""Patching of `nn.Sequential`, leaf modules and unknown models, and the report."""

import copy

import pytest
import torch
from torch import nn

import tileweld as tw
from tests.patching.compare import assert_matches, build_model_pair, needs_torchscript
from tests.patching.models import WIDTH, build_model, build_transformers_model, make_inputs

pytestmark = pytest.mark.cpu


def _build_linear():
    return nn.Linear(WIDTH, WIDTH)


@pytest.mark.parametrize(
    ("children", "expected"),
    [
        (lambda: [nn.RMSNorm(WIDTH), _build_linear()], {"linear": 1}),
        (lambda: [_build_linear(), nn.ReLU(inplace=True), nn.LayerNorm(WIDTH)], {"linear": 1, "norm": 1}),
        (lambda: [_build_linear(), nn.SiLU(), nn.Dropout(0.0), _build_linear(), nn.GELU("tanh")], {"mlp": 1}),
        (lambda: [_build_linear(), nn.GELU(), nn.Dropout(0.5), _build_linear(), nn.ReLU()], {"linear": 2}),
        (lambda: [_build_linear(), nn.GELU()] * 3, {"mlp": 1, "linear": 1}),
        (lambda: [nn.LayerNorm((16, WIDTH)), _build_linear(), nn.ReLU()], {"linear": 1}),
        (lambda: [nn.LayerNorm(WIDTH, elementwise_affine=False), tw.nn.Linear(WIDTH, WIDTH)], {"linear": 1}),
        (lambda: [_build_linear(), nn.Tanh(), _build_linear()], {}),
        (lambda: [nn.Linear(WIDTH, 101), nn.Tanh(), nn.Linear(101, 3)], {"linear": 1}),
    ],
)
def test_sequential_fuses_matching_patterns(children, expected):
    original = nn.Sequential(*children())
    patched = copy.deepcopy(original)
    tw.patch(patched)
    assert assert_matches(patched, original, make_inputs("sequential")) == expected


def test_sequential_supports_insertion_and_slicing():
    patched, original = build_model("sequential"), build_model("sequential")
    tw.patch(patched)
    for model in (patched, original):
        model.insert(3, nn.Softsign())
    assert assert_matches(patched[1:], original[1:], make_inputs("sequential")) == {"linear": 1}


def test_unknown_model_fuses_its_known_blocks():
    """Granite is Llama with scaled residuals."""
    sizes = build_model("llama").config.to_diff_dict() | {"residual_multiplier": 0.5}
    original = build_transformers_model(
        "GraniteForCausalLM", {name: size for name, size in sizes.items() if name != "model_type"}
    )
    patched = copy.deepcopy(original)
    assert "GraniteDecoderLayer" in tw.patch(patched).skipped["model.layers.0"]
    counts = assert_matches(patched, original, make_inputs("llama"))
    assert counts == {"norm": 3, "linears": 1, "rope": 1, "linear": 2, "gated_mlp": 1}


@pytest.mark.parametrize("family", ["llama", "gemma"])
@pytest.mark.parametrize(
    ("weight_dtype", "input_dtype"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_norm_with_mixed_dtypes_returns_original_dtype(family, weight_dtype, input_dtype):
    patched, original = (build_model(family, weight_dtype).model.norm for _ in range(2))
    tw.patch(patched)
    arguments = {"x" if family == "gemma" else "hidden_states": torch.randn(4, WIDTH, dtype=input_dtype)}
    assert assert_matches(patched, original, arguments, torch.bfloat16) == {"norm": 1}


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
@pytest.mark.parametrize("method", ["script", "trace"])
def test_torchscript_child_is_called(method):
    patched, original = build_model("sequential"), build_model("sequential")
    for model in (patched, original):
        model[3] = torch.jit.script(model[3]) if method == "script" else torch.jit.trace(model[3], model[3].weight[0])
    assert tw.patch(patched).skipped == {"3": "is a TorchScript module"}
    assert assert_matches(patched, original, make_inputs("sequential")) == {"linear": 1}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_sequential_accepts_nested_tensors():
    nested = torch.nested.nested_tensor([torch.randn(3, WIDTH), torch.randn(5, WIDTH)])
    torch.testing.assert_close(*(model(nested).unbind() for model in build_model_pair("sequential")))


def test_patch_embedding_with_nchw_output_is_not_patched():
    from timm.layers import PatchEmbed

    embedding = PatchEmbed(16, 4, embed_dim=WIDTH, flatten=False)
    assert tw.patch(embedding).fused == {}
    assert embedding(make_inputs("timm_vit")["x"]).is_contiguous()


@pytest.mark.parametrize(
    ("family", "layer", "replaced_names", "expected"),
    [
        ("llama", "model.layers.0", ["mlp"], "norm + q, k, v; output + residual; norm"),
        ("llama", "model.layers.0", ["mlp", "self_attn"], "norms"),
        ("bert", "bert.encoder.layer.0", ["attention.self"], "MLP + residual; norms"),
        ("swin", "layers.0.blocks.0", ["attn"], "norm + MLP + residual; norm"),
        ("convnext", "stages.0.blocks.0", ["mlp"], "norm"),
        ("encoder_layer", "", ["self_attn"], "MLP + residual; norms"),
    ],
)
def test_report_lists_only_fused_sublayers(family, layer, replaced_names, expected):
    model = build_model(family)
    for name in replaced_names:
        model.get_submodule(layer).set_submodule(name, nn.Softsign())
    assert tw.patch(model).fused[layer] == expected


def test_report_text_groups_equal_layers():
    model = build_model("llama", num_hidden_layers=3)
    model.model.layers[1].mlp.up_proj.register_forward_hook(print)
    assert str(tw.patch(model)).splitlines() == [
        "Fused:",
        "  (model)             loss",
        "  3 × model.layers.*  norm + q, k, v; output + residual; norm + MLP + residual",
        "  model.norm          norm",
        "  lm_head             linear of an unaligned size",
        "Skipped:",
        "  model.layers.1.mlp.up_proj  has a hook, so it is called instead of inlined",
    ]
    assert str(tw.patch(nn.Conv2d(3, 8, 4, stride=4))) == "Nothing was fused."

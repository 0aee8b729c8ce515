"""peft's LoRA, added before or after `patch`."""

import contextlib
import copy
import pickle

import pytest
import torch

import tileweld as tw
from tests.patching.compare import assert_close, assert_matches, count_kernel_calls, run_step
from tests.patching.models import DEVICE, build_model, make_inputs

_LLAMA_QV = [f"model.layers.0.self_attn.{name}" for name in ("q_proj", "v_proj")]
_LLAMA_OTHER_LINEARS = [
    f"model.layers.0.{name}"
    for name in ("self_attn.k_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
]


def make_lora_config(targets, **options):
    import peft

    return peft.LoraConfig(target_modules=targets, init_lora_weights=False, lora_alpha=20, **options)


def add_lora(model, targets, **options):
    import peft

    torch.manual_seed(3)
    return peft.get_peft_model(model, make_lora_config(targets, **options)).train()


def build_lora_layer_pair(dtype=torch.float32, **options):
    """Return `(patched, original, inputs)`. peft keeps `lora_A` and `lora_B` in float32."""
    original = add_lora(torch.nn.Sequential(torch.nn.Linear(24, 40, device=DEVICE, dtype=dtype)), ["0"], **options)
    patched = copy.deepcopy(original)
    tw.patch(patched)
    return patched, original, {"input": torch.randn(2, 9, 24, device=DEVICE, dtype=dtype)}


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("patch_first", [False, True], ids=["modify_first", "patch_first"])
@pytest.mark.parametrize(
    ("family", "targets", "adapted_names", "expected"),
    [
        (
            "llama",
            "all-linear",
            _LLAMA_QV + _LLAMA_OTHER_LINEARS,
            {"norm", "rope", "gated_activation", "linear_cross_entropy"},
        ),
        ("llama", ["q_proj", "v_proj"], _LLAMA_QV, {"norm", "rope", "linear", "gated_mlp", "linear_cross_entropy"}),
        ("gpt2", ["c_attn"], ["transformer.h.0.attn.c_attn"], {"norm", "linear", "mlp", "linear_cross_entropy"}),
    ],
    ids=["llama-all", "llama-qv", "gpt2"],
)
def test_lora_trains_and_merges(family, targets, adapted_names, expected, patch_first):
    patched, original = build_model(family), add_lora(build_model(family), targets)
    if patch_first:
        tw.patch(patched, keep_logits=False)
    patched = add_lora(patched, targets)
    if not patch_first:
        report = tw.patch(patched, keep_logits=False)
        names = [f"base_model.model.{name}" for name in adapted_names]
        assert report.skipped == dict.fromkeys(names, "is a peft adapter, so it is called instead of inlined")
        assert {report.fused[name] for name in names} == {"lora_B + scale + residual"}
    with count_kernel_calls() as counts:
        actual = run_step(patched, make_inputs(family))
    assert set(counts) == (expected if patch_first else expected | {"linear"})
    assert_close(
        actual, {name: value for name, value in run_step(original, make_inputs(family)).items() if name != "logits"}
    )
    merged = [model.merge_and_unload().eval() for model in (patched, original)]
    assert assert_matches(*merged, make_inputs(family))["linears"] == 1


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_layer_matches_with_dropout(dtype, autocast):
    patched, original, inputs = build_lora_layer_pair(dtype, lora_dropout=0.3)
    context = (lambda: torch.autocast(DEVICE, torch.bfloat16)) if autocast else contextlib.nullcontext
    for model in (patched, pickle.loads(pickle.dumps(patched))):
        assert assert_matches(model, original, inputs, torch.bfloat16 if autocast else dtype, context) == {"linear": 1}


def _add_second_adapter(model):
    torch.manual_seed(4)
    model.add_adapter("other", make_lora_config(["0"], r=3))
    model.base_model.set_adapter(["default", "other"])


def _make_hook_adder(name):
    return lambda model: model.get_submodule(f"base_model.model.0.{name}").register_forward_hook(lambda *call: -call[2])


@pytest.mark.parametrize(
    ("modify", "expected_call_count"),
    [
        (_add_second_adapter, 2),
        (_make_hook_adder("base_layer"), 1),
        (_make_hook_adder("lora_A.default"), 1),
        (_make_hook_adder("lora_B.default"), 0),
        (lambda model: model.merge_adapter(), 0),
        (lambda model: model.disable_adapter_layers(), 0),
    ],
    ids=["two adapters", "hooked base", "hooked A", "hooked B", "merged", "disabled"],
)
def test_lora_layer_reflects_changes_after_patch(modify, expected_call_count):
    patched, original, inputs = build_lora_layer_pair()
    modify(patched), modify(original)
    assert assert_matches(patched, original, inputs)["linear"] == expected_call_count


@pytest.mark.parametrize("option", ["use_dora", "lora_bias"])
def test_lora_variants_fall_back(option):
    assert not assert_matches(*build_lora_layer_pair(**{option: True}))


def test_lora_falls_back_for_mixed_adapter_batch():
    patched, original, inputs = build_lora_layer_pair()
    assert not assert_matches(patched.eval(), original.eval(), inputs | {"adapter_names": ["default", "__base__"]})


def test_lora_falls_back_for_scale_in_float16():
    patched, original, inputs = build_lora_layer_pair()
    assert not assert_matches(patched, original, inputs, torch.float16, lambda: torch.autocast(DEVICE, torch.float16))

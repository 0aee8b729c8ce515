"""Patching changes how one model computes, and nothing else."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import types
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import tileweld as tw
from tests.patching.compare import assert_matches, build_model_pair, count_kernel_calls
from tests.patching.models import FAMILIES, WIDTH, build_model, make_inputs

pytestmark = pytest.mark.cpu


def _run_python(code, *arguments):
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=Path(__file__).parents[2], check=True)


def _describe_structure(model):
    return [(name, type(module), set(vars(module))) for name, module in model.named_modules()]


@pytest.mark.parametrize("family", FAMILIES)
def test_patch_preserves_state_and_unpatch_restores_classes(family):
    model, other_model = build_model(family), build_model(family)
    structure, text, signature = _describe_structure(model), repr(model), inspect.signature(model.forward)
    state = model.state_dict(keep_vars=True)
    first_report = tw.patch(model)
    patched_structure = _describe_structure(model)
    assert patched_structure != structure == _describe_structure(other_model)
    assert (repr(model), inspect.signature(model.forward)) == (text, signature)
    assert [(name, id(value)) for name, value in model.state_dict(keep_vars=True).items()] == [
        (name, id(value)) for name, value in state.items()
    ]
    assert tw.patch(model) == first_report
    assert _describe_structure(model) == patched_structure
    tw.unpatch(model)
    assert _describe_structure(model) == structure


def test_patch_preserves_optimizer_and_tied_weights():
    patched, original = build_model("gpt2"), build_model("gpt2")
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (patched, original)]
    tw.patch(patched)
    for _ in range(2):
        assert_matches(patched, original, make_inputs("gpt2"))
        for optimizer in optimizers:
            optimizer.step()
    assert patched.lm_head.weight is patched.transformer.wte.weight


@pytest.mark.parametrize(
    "make_copy", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
def test_copy_is_patched_and_independent(make_copy):
    patched, original = build_model_pair("gpt2", keep_logits=False)
    copied = make_copy(patched)
    assert _describe_structure(copied) == _describe_structure(patched)
    for parameter in patched.parameters():
        nn.init.zeros_(parameter)
    tw.unpatch(patched)
    assert assert_matches(copied.eval(), original.eval(), make_inputs("gpt2"))["mlp"] == 1


def test_pickle_loads_in_new_process(tmp_path):
    patched, _ = build_model_pair("llama", keep_logits=False)
    torch.save((patched, make_inputs("llama"), patched(**make_inputs("llama")).loss), tmp_path / "model.pt")
    _run_python(
        "import sys, torch; model, inputs, loss = torch.load(sys.argv[1], weights_only=False); out = model(**inputs);"
        "assert out.logits is None; torch.testing.assert_close(out.loss, loss)",
        tmp_path / "model.pt",
    )


def test_patched_model_uses_new_dtypes_and_weights():
    patched, original = build_model_pair("llama")
    assert_matches(patched, original, make_inputs("llama"))
    for model in (patched, original):
        torch.manual_seed(0)
        model.resize_token_embeddings(128, mean_resizing=False)
        model.to(torch.float16)
    assert assert_matches(patched, original, make_inputs("llama"), torch.float16)["gated_mlp"] == 1


def test_save_pretrained_writes_an_unpatched_model(tmp_path):
    import transformers

    patched, original = build_model_pair("llama")
    assert type(patched).config_class is type(original).config_class
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (type(loaded), loaded.config.architectures) == (type(original), ["LlamaForCausalLM"])
    torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_deleted_model_is_freed_without_garbage_collection():
    model = build_model_pair("llama")[0]
    model(**make_inputs("llama"))
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_unpatch_keeps_later_parametrization():
    norm = nn.LayerNorm(WIDTH)
    tw.patch(norm)
    parametrize.register_parametrization(norm, "weight", nn.Softplus())
    tw.unpatch(norm)
    assert parametrize.is_parametrized(norm)
    assert type(parametrize.remove_parametrizations(norm, "weight")) is nn.LayerNorm


def _wrap_in_mixed_precision(model):
    """Wrap `forward` as `Accelerator.prepare` does, without changing accelerate's process-wide state."""
    from accelerate.utils import convert_outputs_to_fp32

    wrapped = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward.__func__))
    model.forward = types.MethodType(wrapped, model)
    return model


def test_forward_wrapped_after_patch_reflects_unpatch_and_patch():
    model = _wrap_in_mixed_precision(build_model_pair("llama", keep_logits=False)[0])
    tw.unpatch(model)
    with count_kernel_calls() as counts:
        assert model(**make_inputs("llama")).logits is not None
    assert counts == {}
    for keep_logits in (True, False):
        assert tw.patch(model, keep_logits=keep_logits).skipped == {}
        assert (model(**make_inputs("llama")).logits is not None) == keep_logits


def test_forward_wrapped_before_patch_is_reported():
    report = tw.patch(_wrap_in_mixed_precision(build_model("llama")), keep_logits=False)
    assert "" not in report.fused
    assert report.skipped == {"": "forward is overridden on the instance, so keep_logits=False has no effect"}


def test_invalid_calls_raise_original_errors():
    block = build_model_pair("timm_vit")[0].blocks[0]
    tokens = torch.randn(1, 4, WIDTH)
    with pytest.raises(TypeError, match="unexpected keyword argument 'mask'"):
        block(tokens, mask=None)
    with pytest.raises(TypeError, match="multiple values"):
        block(tokens, x=tokens)
    with pytest.raises(TypeError, match="missing 1 required"):
        block()
    with pytest.raises(RuntimeError, match="normalized_shape"):
        block(tokens[..., 1:])


def test_patch_errors_name_the_invalid_argument():
    for function in (tw.patch, tw.unpatch):
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not a str"):
            function("gpt2")
    with pytest.raises(TypeError, match="keep_logits"):
        tw.patch(nn.ReLU(), keep_logits="no")


def test_patch_does_not_import_model_libraries():
    _run_python(
        "import sys, torch, tileweld; tileweld.patch(torch.nn.TransformerEncoderLayer(8, 2));"
        "assert not {'transformers', 'timm', 'peft', 'accelerate'} & set(sys.modules)"
    )

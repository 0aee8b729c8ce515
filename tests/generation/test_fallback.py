"""What the decode loop cannot do exactly runs transformers' loop, and `explain` says why."""

import copy

import pytest
import torch

import tileweld as tw
from tests.generation.helpers import (
    assert_decodes_like,
    assert_same_output,
    build_decoder_pair,
    collect_fallback_reasons,
    make_prompt,
    run_generate,
)
from tests.patching.models import DEVICE, build_model, build_transformers_model
from tileweld.compat.capture_check import CaptureCheck

pytestmark = [pytest.mark.usefixtures("reference_operators"), pytest.mark.cpu]


def assert_falls_back(patched, original, reason, prompt=None, **options):
    with collect_fallback_reasons() as reasons:
        actual = run_generate(patched, prompt, **options)
    assert len(reasons) == 1
    assert reason in reasons[0]
    assert_same_output(actual, run_generate(original, prompt, **options))


class CountingModule(torch.nn.Module):
    call_count = 0

    def forward(self, input):
        self.call_count += 1
        return input * self.call_count


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"cache_implementation": "static"}, "the cache is a StaticCache"),
        ({"use_cache": False}, "no cache"),
        ({"output_hidden_states": True}, "output_hidden_states is set"),
        ({"token_type_ids": torch.ones(2, 8, dtype=torch.int64)}, "passes token_type_ids"),
    ],
)
def test_unsupported_option(options, reason):
    assert_falls_back(*build_decoder_pair("gpt2"), reason, **options)


def test_assisted_decoding():
    assistant = build_model("llama").eval()
    assert_falls_back(*build_decoder_pair(), "assisted decoding", make_prompt(1), assistant_model=assistant)


def test_padding_after_a_token():
    prompt = make_prompt()
    prompt["attention_mask"][1, 4] = 0
    assert_falls_back(*build_decoder_pair(), "padding after a token", prompt)


def _override_input_preparation(model):
    prepare = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = lambda input_ids, inputs_embeds=None, **kwargs: prepare(
        input_ids // 2, **kwargs
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.model.norm.register_forward_hook(lambda *call: -call[2]), "model.model.norm has a hook"),
        (lambda model: setattr(model.model.layers[0].mlp, "forward", torch.sin), "forward is overridden"),
        (lambda model: setattr(model.model, "norm", CountingModule()), "CountingModule"),
        (lambda model: model.double(), "torch.float64"),
        (lambda model: model.register_buffer("other", torch.empty(1, device="meta")), "has a tensor on meta"),
        (lambda model: model.register_buffer("other", torch.eye(2).to_sparse()), "has a sparse"),
        (lambda model: setattr(model, "state", vars(model)), "contains itself"),
        (_override_input_preparation, "prepare_inputs_for_generation is overridden"),
    ],
)
def test_change_after_a_call(change, reason):
    models = build_decoder_pair()
    assert_decodes_like(*models)
    for model in models:
        change(model)
    assert_falls_back(*models, reason)


def test_monkeypatched_function(monkeypatch):
    models = build_decoder_pair()
    assert_decodes_like(*models)
    monkeypatch.setattr("transformers.models.llama.modeling_llama.rotate_half", lambda input: input)
    assert_falls_back(*models, "<lambda>, from tests.generation.test_fallback")


def test_global_hook():
    with torch.nn.modules.module.register_module_forward_hook(lambda *call: None):
        assert_falls_back(*build_decoder_pair(), "global module hook")


def test_hooks_that_transformers_leaves_registered_are_ignored():
    patched, original = build_decoder_pair()
    patched(**make_prompt(), output_hidden_states=True)
    patched.enable_input_require_grads()
    assert_decodes_like(patched, original)


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("gpt2", {"resid_pdrop": 0.5}, "draws random numbers"),
        ("llama", {"attention_dropout": 0.5}, "passes dropout"),
    ],
)
def test_dropout_keeps_the_original_masks(family, overrides, reason):
    assert_falls_back(*(model.train() for model in build_decoder_pair(family, **overrides)), reason)


def test_dynamic_rope():
    rope_parameters = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    models = build_decoder_pair(rope_parameters=rope_parameters, max_position_embeddings=10)
    assert_falls_back(*models, "may synchronize with the host")


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("DiffLlamaForCausalLM", {}, "attention is not standard"),
        ("Llama4ForCausalLM", {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 32}, "mask"),
        ("GptOssForCausalLM", {"num_local_experts": 2, "num_experts_per_tok": 1}, "passes s_aux"),
    ],
)
def test_nonstandard_attention(architecture, settings, reason):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"head_dim": 16, "num_hidden_layers": 1, "vocab_size": 101, "pad_token_id": 0, "eos_token_id": None}
    original = build_transformers_model(architecture, sizes | settings).to(DEVICE).eval()
    tw.patch(patched := copy.deepcopy(original))
    assert_falls_back(patched, original, reason)


@pytest.mark.parametrize("function", [lambda x: x + torch.ones(2).to(x.device), lambda x: x[torch.arange(2)]])
def test_capture_check_rejects_a_copy_from_the_host_but_not_a_scalar(function):
    input = torch.empty(2, device="meta")
    with CaptureCheck(input.device):
        assert (input * torch.tensor(2.0)).shape == (2,)
        with pytest.raises(NotImplementedError, match="copies between devices"):
            function(input)


def test_explain_names_the_reason_or_the_attention_kernel():
    patched, _ = build_decoder_pair()
    assert "generate: fallback to PyTorch, because it uses beam search" in str(
        tw.explain(run_generate, patched, num_beams=2)
    )
    counts = {call.name: call.count for call in tw.explain(run_generate, patched).calls}
    assert "generate" not in counts
    assert counts["decode_attention"] == 2 * 5

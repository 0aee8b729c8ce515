"""The decode loop gives the results of transformers' loop, and makes the same calls to the user's code."""

import pytest
import torch

import tileweld as tw
from tests.generation.helpers import (
    assert_decodes_like,
    assert_same_cache,
    assert_same_output,
    build_decoder_pair,
    collect_fallback_reasons,
    get_cache,
    make_prompt,
    run_generate,
)
from tests.patching.models import DEVICE, build_transformers_model
from tests.patching.test_lora import add_lora
from tileweld.dispatch.records import FallbackCall, record_calls

_SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 101, "pad_token_id": 0}
_SIZES |= {"intermediate_size": 128, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.1}


def _stop_at_length(length):
    """Return options that end the sequences before `max_length`, and let the steps run ahead."""

    def force_eos(input_ids, scores):
        scores[:, 1] = 1e4 if input_ids.shape[1] == length - 1 else -1e4
        return scores

    return {"max_new_tokens": 20, "eos_token_id": 1, "logits_processor": [force_eos]}


class RecordingStreamer:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        assert tokens.device.type == "cpu"
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "gemma2"])
def test_kernels_decode_like_the_original(family):
    assert_decodes_like(*build_decoder_pair(family, num_hidden_layers=1), max_new_tokens=4)


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {"num_beams": 2}), ("gemma3", {"cache_implementation": "static", "disable_compile": True})],
)
def test_transformers_loop_runs_the_fused_layers(family, options):
    patched, original = build_decoder_pair(family, num_hidden_layers=1)
    with record_calls() as calls:
        actual = run_generate(patched, max_new_tokens=3, **options)
    assert [call.name for call in calls if isinstance(call, FallbackCall)] == ["generate"]
    assert sum(call.name in ("mlp", "gated_mlp") for call in calls) == 3
    assert_same_output(actual, run_generate(original, max_new_tokens=3, **options))


@pytest.mark.usefixtures("reference_operators")
class TestLoop:
    @pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen2", "gemma"])
    def test_fused_family(self, family):
        assert_decodes_like(*build_decoder_pair(family))

    def test_sliding_and_full_layers(self):
        layer_types = ["sliding_attention", "full_attention"]
        assert_decodes_like(*build_decoder_pair("gemma3", layer_types=layer_types, attn_logit_softcapping=None))

    @pytest.mark.parametrize(
        ("architecture", "settings"),
        [
            ("PhiForCausalLM", {}),  # partial RoPE
            ("Phi3ForCausalLM", {}),
            ("CohereForCausalLM", {}),  # interleaved RoPE, and scaled logits
            ("OPTForCausalLM", {"ffn_dim": 128, "word_embed_proj_dim": 64}),
        ],
    )
    def test_family_without_an_attention_rule(self, architecture, settings):
        original = build_transformers_model(architecture, _SIZES | settings).to(DEVICE).eval()
        patched = build_transformers_model(architecture, _SIZES | settings).to(DEVICE).eval()
        patched.load_state_dict(original.state_dict())
        tw.patch(patched)
        assert_decodes_like(patched, original)

    def test_module_with_a_config_that_is_not_of_transformers(self):
        patched, original = build_decoder_pair()
        patched.model.norm.config = {"note": 1}
        assert_decodes_like(patched, original)

    def test_lora(self):
        patched, original = (add_lora(model, "all-linear").eval() for model in build_decoder_pair())
        tw.patch(patched)
        assert_decodes_like(patched, original)

    @pytest.mark.parametrize(
        "options",
        [
            {"top_p": 0.8, "temperature": 0.7},
            {"top_k": 5, "repetition_penalty": 1.5, "num_return_sequences": 2},
            {"eos_token_id": list(range(30)), "max_new_tokens": 40, "min_new_tokens": 2},
        ],
    )
    def test_seed_gives_the_same_samples_and_generator_state(self, options):
        outputs, next_values = [], []
        with collect_fallback_reasons() as reasons:
            for model in build_decoder_pair():
                outputs.append(run_generate(model, do_sample=True, output_scores=True, **options))
                next_values.append(torch.rand(1, device=DEVICE))
        assert reasons == []
        assert_same_output(*outputs)
        assert next_values[0] == next_values[1]

    @pytest.mark.parametrize("batch_size", [1, 3])
    def test_callbacks_get_the_same_calls_until_an_early_stop(self, batch_size):
        def run_with_callbacks(model):
            streamer = RecordingStreamer()

            def process_logits(input_ids, scores):
                streamer.events.append(("processor", input_ids.tolist()))
                return scores.mul_(2)

            def should_stop(input_ids, scores):
                streamer.events.append(("criterion", input_ids.tolist(), len(scores)))
                return torch.arange(batch_size, device=DEVICE) == input_ids.shape[1] - 11

            options = {"logits_processor": [process_logits], "stopping_criteria": [should_stop], "streamer": streamer}
            options |= {"eos_token_id": 1, "output_scores": True, "max_new_tokens": 20}
            return run_generate(model, make_prompt(batch_size), **options), streamer.events

        with collect_fallback_reasons() as reasons:
            (actual, events), (expected, expected_events) = map(run_with_callbacks, build_decoder_pair())
        assert (reasons, events) == ([], expected_events)
        assert actual.sequences.shape[1] == 10 + batch_size
        assert_same_output(actual, expected)
        assert_same_cache(get_cache(actual), get_cache(expected))

    @pytest.mark.parametrize("family", ["llama", "mistral"])
    def test_step_that_ran_ahead_is_not_in_the_cache(self, family):
        assert get_cache(assert_decodes_like(*build_decoder_pair(family), **_stop_at_length(12))).get_seq_length() == 11

    @pytest.mark.parametrize("max_new_tokens", [1, 2])
    def test_short_generation_returns_a_tensor(self, max_new_tokens):
        options = {"max_new_tokens": max_new_tokens, "return_dict_in_generate": False, "output_logits": False}
        assert torch.equal(*(run_generate(model, **options) for model in build_decoder_pair()))

    def test_prompt_of_embeddings(self):
        patched, original = build_decoder_pair()
        prompt = make_prompt()
        prompt["inputs_embeds"] = original.get_input_embeddings()(prompt.pop("input_ids")).detach()
        assert_decodes_like(patched, original, prompt)

    @pytest.mark.parametrize("family", ["llama", "mistral"])
    @pytest.mark.parametrize("passes_empty_cache", [False, True])
    def test_cache_continues_in_the_next_turn(self, family, passes_empty_cache):
        from transformers import DynamicCache

        def run_two_turns(model):
            prompt = make_prompt()
            first = run_generate(model, prompt, past_key_values=DynamicCache() if passes_empty_cache else None)
            run_generate(model, make_prompt(seed=2))  # reuses the first turn's buffers
            input_ids = torch.cat([first.sequences, prompt["input_ids"][:, :2]], dim=1)
            mask = torch.nn.functional.pad(prompt["attention_mask"], (0, 8), value=1)
            return run_generate(
                model, {"input_ids": input_ids, "attention_mask": mask}, past_key_values=get_cache(first)
            )

        with collect_fallback_reasons() as reasons:
            actual, expected = map(run_two_turns, build_decoder_pair(family))
        assert reasons == []
        assert_same_output(actual, expected)
        assert_same_cache(get_cache(actual), get_cache(expected))

    def test_exception_in_a_callback_leaves_the_cache_and_the_model_usable(self):
        from transformers import DynamicCache

        def interrupt(input_ids, scores):
            if input_ids.shape[1] == 12:
                raise KeyboardInterrupt
            return False

        models, caches = build_decoder_pair(), [DynamicCache(), DynamicCache()]
        for model, cache in zip(models, caches, strict=True):
            with pytest.raises(KeyboardInterrupt):
                run_generate(model, past_key_values=cache, stopping_criteria=[interrupt])
        assert_decodes_like(*models, make_prompt(seed=2))
        assert_same_cache(*caches)

    @pytest.mark.parametrize("family", ["llama", "mistral"])
    def test_user_code_sees_the_current_cache(self, family):
        from transformers import DynamicCache

        def list_lengths(model):
            cache, streamer = DynamicCache(config=model.config), RecordingStreamer()
            streamer.put = streamer.end = lambda *_: streamer.events.append(cache.get_seq_length())
            run_generate(model, past_key_values=cache, streamer=streamer, **_stop_at_length(12))
            return streamer.events

        patched_lengths, original_lengths = map(list_lengths, build_decoder_pair(family))
        assert patched_lengths == original_lengths == [0, 8, 9, 10, 11, 11]

    def test_criterion_can_replace_the_last_token(self):
        def replace_token(input_ids, scores):
            input_ids[:, -1] = 7
            return False

        assert_decodes_like(*build_decoder_pair(), stopping_criteria=[replace_token])

    def test_no_step_runs_ahead_on_an_invalid_pad_token(self):
        def force_eos(input_ids, scores):
            scores[input_ids.shape[1] - 8, 1] = 1e4
            return scores

        output = assert_decodes_like(
            *build_decoder_pair(), logits_processor=[force_eos], eos_token_id=1, pad_token_id=500
        )
        assert output.sequences[:, -1].tolist() == [500, 1]

    def test_no_step_runs_ahead_past_the_position_embeddings(self):
        models = build_decoder_pair("gpt2", n_positions=12)
        assert assert_decodes_like(*models, **_stop_at_length(13)).sequences.shape[1] == 13

    def test_rope_continues_past_the_position_limit(self):
        assert_decodes_like(*build_decoder_pair(max_position_embeddings=10))

    def test_inference_mode_alternates_with_the_default(self):
        models = build_decoder_pair()
        for is_enabled in (True, False, True):
            with torch.inference_mode(is_enabled):
                assert_decodes_like(*models)

    @pytest.mark.parametrize(("dtype", "autocast"), [(torch.bfloat16, False), (torch.float32, True)])
    def test_16_bit_logits_are_close(self, dtype, autocast):
        force_token = [lambda input_ids, scores: scores.index_fill(1, input_ids[0, -3, None], torch.inf)]
        patched, original = build_decoder_pair(dtype=dtype)
        for _ in range(2):  # autocast frees its copies of the weights between the calls
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast), collect_fallback_reasons() as reasons:
                outputs = [run_generate(model, logits_processor=force_token) for model in (patched, original)]
            actual, expected = (torch.stack(output.logits) for output in outputs)
            assert reasons == []
            assert (actual - expected).norm() < 0.03 * expected.norm()

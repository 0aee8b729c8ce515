"""Graphs of transformers' logits processors give the tokens of its loop."""

import pytest
import torch

from tests.generation.helpers import build_decoder_pair, list_idle_decoders, make_prompt, run_generate

pytestmark = pytest.mark.usefixtures("reference_operators", "graphs_on_any_device")


def assert_same_tokens(models, prompt=None, **options):
    options = {"max_new_tokens": 10, "output_logits": False} | options
    actual, expected = (run_generate(model, prompt, **options).sequences for model in models)
    assert torch.equal(actual, expected)
    return actual


def test_each_setting_gets_its_own_graph():
    models, prompt, keys = build_decoder_pair(), make_prompt(3), []
    settings = [{"top_p": 0.8}, {"top_p": 0.3}, {"top_k": 3, "temperature": 0.2}, {"min_p": 0.5}, {"top_p": 0.3}]
    for options in ({}, *({"do_sample": True} | setting for setting in settings)):
        assert_same_tokens(models, prompt, **options)
        (decoder,) = list_idle_decoders(models[0])
        keys.append(list(decoder.selection_graphs)[-1])
        assert len(decoder.selection_graphs) <= 2
    assert len(set(keys)) == 5


def test_minimum_length_applies_to_each_call():
    models = build_decoder_pair()
    for model in models:  # makes 1 and 2 the most likely tokens
        model.lm_head.bias = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight[:, 0]))
        model.lm_head.bias.data[1], model.lm_head.bias.data[2] = 200, 100
    for length, min_new_tokens, eos_token in ((8, 3, 1), (8, 6, 1), (5, 2, 1), (12, 5, 1), (8, 4, [1, 2])):
        tokens = assert_same_tokens(
            models, make_prompt(2, length), min_new_tokens=min_new_tokens, eos_token_id=eos_token
        )
        assert tokens.shape[1] == length + min_new_tokens + 1
    assert list_idle_decoders(models[0])[0].selection_graphs


@pytest.mark.parametrize("options", [{"repetition_penalty": 2.0}, {"output_scores": True}, {"output_logits": True}])
def test_other_processors_and_returned_scores_get_no_graph(options):
    models = build_decoder_pair()
    assert_same_tokens(models, **options)
    assert list_idle_decoders(models[0])[0].selection_graphs == {}

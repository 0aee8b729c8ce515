"""Compares `generate` of a patched model and an unpatched copy, without `record_calls`, which disables graphs."""

import contextlib
from unittest import mock

import torch

from tests.patching.compare import build_model_pair
from tests.patching.models import DEVICE, VOCAB_SIZE
from tileweld.generation import api, session


def build_decoder_pair(family="llama", dtype=torch.float32, **overrides):
    return [model.eval() for model in build_model_pair(family, dtype, **{"num_hidden_layers": 2} | overrides)]


def make_prompt(batch_size=2, length=8, seed=1):
    """The first of several rows has left padding."""
    generator = torch.Generator().manual_seed(seed)
    input_ids = torch.randint(2, VOCAB_SIZE, (batch_size, length), generator=generator).to(DEVICE)
    mask = torch.ones_like(input_ids)
    mask[0, : 3 * (batch_size > 1)] = 0
    return {"input_ids": input_ids, "attention_mask": mask}


@contextlib.contextmanager
def collect_fallback_reasons():
    reasons = []
    with mock.patch.object(api, "record_call", lambda call: reasons.append(call.reason)):
        yield reasons


def run_generate(model, prompt=None, **options):
    torch.manual_seed(5)
    defaults = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**make_prompt() if prompt is None else prompt, **defaults | options)


def get_cache(output):
    return output["cache" if "cache" in output else "past_key_values"]


def assert_same_output(actual, expected):
    assert type(actual) is type(expected)
    assert list(actual) == list(expected)
    for name in actual.keys() & {"sequences", "scores", "logits"}:
        torch.testing.assert_close(actual[name], expected[name], atol=2e-4, rtol=2e-4)


def assert_same_cache(actual, expected):
    """Padding, which nothing attends to, starts at index 0 of the first row."""
    for layer, expected_layer in zip(actual.layers, expected.layers, strict=True):
        assert (type(layer), layer.get_seq_length()) == (type(expected_layer), expected_layer.get_seq_length())
        assert layer.keys.shape == expected_layer.keys.shape
        start = max(3 - (layer.get_seq_length() - layer.keys.shape[2]), 0)
        for name in ("keys", "values"):
            tensors = (getattr(each, name)[:, :, start:] for each in (layer, expected_layer))
            torch.testing.assert_close(*tensors, atol=2e-4, rtol=2e-4)


def assert_decodes_like(patched, original, prompt=None, **options):
    """Check that `patched` runs the decode loop and gives the result of `original`, and return it."""
    with collect_fallback_reasons() as reasons:
        actual = run_generate(patched, prompt, **options)
    expected = run_generate(original, prompt, **options)
    assert reasons == []
    assert_same_output(actual, expected)
    assert_same_cache(get_cache(actual), get_cache(expected))
    return actual


def list_idle_decoders(model):
    return [decoder for _, decoder in session._pools[model].idle_decoders]

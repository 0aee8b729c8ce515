"""The reuse, growth and limits of decoders, changes to the model between calls, and concurrent calls."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import tileweld as tw
from tests.generation.helpers import (
    assert_decodes_like,
    assert_same_output,
    build_decoder_pair,
    collect_fallback_reasons,
    list_idle_decoders,
    make_prompt,
    run_generate,
)
from tests.patching.test_lora import add_lora, make_lora_config
from tileweld.generation import graphs, session
from tileweld.generation.decoder import Decoder

pytestmark = pytest.mark.usefixtures("reference_operators")


def test_one_decoder_serves_other_prompt_lengths_and_nearby_batch_sizes():
    patched, original = build_decoder_pair()
    for batch_size, length in ((4, 8), (3, 20), (4, 5)):
        assert_decodes_like(patched, original, make_prompt(batch_size, length))
    (decoder,) = list_idle_decoders(patched)
    assert decoder.shape.batch_size == 4
    assert decoder.eager_step_count == (1 if decoder.device.type == "cuda" else 15)


@pytest.mark.parametrize("is_reusable", [True, False])
def test_cache_grows_with_the_real_length(is_reusable, monkeypatch):
    monkeypatch.setattr(session, "_CAPACITY_STEP", 16)
    if not is_reusable:
        monkeypatch.setattr(session, "get_max_idle_bytes", lambda device: 0)
    layer_types = ["sliding_attention", "full_attention"]
    patched, original = build_decoder_pair("gemma3", layer_types=layer_types, attn_logit_softcapping=None)
    options = {"max_new_tokens": None, "max_length": 131072, "stopping_criteria": [lambda ids, _: ids.shape[1] == 60]}
    with mock.patch.object(Decoder, "load", autospec=True, side_effect=Decoder.load) as load:
        assert_decodes_like(patched, original, **options)
    sliding, full = zip(
        *([layer.capacity for layer in call.args[0].shape.layers] for call in load.mock_calls), strict=True
    )
    assert max(sliding) <= 32
    assert full[0] <= 32 < 60 <= full[-1] <= 128
    assert bool(list_idle_decoders(patched)) == is_reusable


def test_idle_decoders_are_bounded_in_number_and_bytes(monkeypatch):
    monkeypatch.setattr(session, "MAX_IDLE_DECODERS", 2)
    patched, _ = build_decoder_pair()
    for batch_size in (1, 2, 4):
        run_generate(patched, make_prompt(batch_size), max_new_tokens=2)
    decoders = list_idle_decoders(patched)
    assert [decoder.shape.batch_size for decoder in decoders] == [2, 4]
    monkeypatch.setattr(session, "get_max_idle_bytes", lambda device: decoders[1].shape.get_cache_bytes())
    run_generate(patched, make_prompt(1), max_new_tokens=2)
    assert [decoder.shape.batch_size for decoder in list_idle_decoders(patched)] == [1]


@pytest.mark.parametrize("unpatches", [True, False])
def test_unpatch_or_deleting_the_model_frees_its_decoders(unpatches):
    patched, original = build_decoder_pair()
    run_generate(patched)
    reference = weakref.ref(list_idle_decoders(patched)[0])
    if unpatches:
        tw.unpatch(patched)
        assert type(patched) is type(original)
    else:
        del patched
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_of_a_model_that_has_generated_has_its_own_decoder(make_copy):
    patched, original = build_decoder_pair()
    run_generate(patched)
    model_copy = make_copy(patched)
    patched.lm_head.weight.data.zero_()
    assert_decodes_like(model_copy, original)
    assert list_idle_decoders(model_copy) != list_idle_decoders(patched)


def _step_optimizer(model):
    for parameter in model.parameters():
        parameter.grad = parameter.detach().sin()
    torch.optim.SGD(model.parameters(), lr=0.3).step()


def _replace_weight(model):
    layer = model.model.layers[1].mlp.down_proj
    layer.weight = torch.nn.Parameter(-layer.weight.detach())


def _replace_data(model):
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)


_CHANGES = {
    "optimizer step": _step_optimizer,
    "new parameter": _replace_weight,
    "new data": _replace_data,
    "new buffer": lambda model: setattr(model.model.rotary_emb, "inv_freq", 3 * model.model.rotary_emb.inv_freq),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 1),
}


@pytest.mark.parametrize("change", _CHANGES)
def test_change_between_calls_is_seen(change):
    models = build_decoder_pair()
    before = assert_decodes_like(*models)
    for model in models:
        _CHANGES[change](model)
    assert not torch.allclose(assert_decodes_like(*models).logits[-1], before.logits[-1], atol=1e-2)


def test_switched_and_disabled_adapters_are_seen_and_their_decoders_reused():
    models = [add_lora(model, ["q_proj", "down_proj"]).eval() for model in build_decoder_pair()]
    for model in models:
        torch.manual_seed(4)
        model.add_adapter("other", make_lora_config(["v_proj"]))
        model.eval()
    for name in ("default", "other", "default"):
        for model in models:
            model.set_adapter(name)
        assert_decodes_like(*models)
    assert len(list_idle_decoders(models[0].get_base_model())) == 2
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_decodes_like(*models)


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_concurrent_calls_match_serial_ones(is_interleaved):
    patched, original = build_decoder_pair()
    barrier = threading.Barrier(2, timeout=120)

    def wait_for_other_thread(input_ids, scores):
        barrier.wait()
        return scores

    def run_calls(seed):
        options = {"logits_processor": [wait_for_other_thread] * is_interleaved, "max_new_tokens": 8}
        # With one candidate, sampling uses the shared generator and still has one result.
        return [
            run_generate(patched, make_prompt(size, seed=seed), do_sample=True, top_k=1, **options)
            for size in (2, 1, 2)
        ]

    with collect_fallback_reasons() as reasons, ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run_calls, (1, 2)))
    assert reasons == []
    for seed, outputs in zip((1, 2), results, strict=True):
        for output in outputs:
            prompt = make_prompt(len(output.sequences), seed=seed)
            assert_same_output(output, run_generate(original, prompt, max_new_tokens=8))
    assert any(decoder.graph is not None for decoder in list_idle_decoders(patched)) == torch.cuda.is_available()


def test_capture_waits_for_other_threads_and_then_times_out():
    is_blocking, may_exit = threading.Event(), threading.Event()

    def block_until_released():
        with graphs.block_capture():
            is_blocking.set()
            may_exit.wait(60)

    with ThreadPoolExecutor(1) as pool, graphs.block_capture():
        future = pool.submit(block_until_released)
        is_blocking.wait(60)
        blocked_result = graphs.try_call_exclusively(lambda: "captured")
        may_exit.set()
        future.result()
        assert (blocked_result, graphs.try_call_exclusively(lambda: "captured")) == (None, "captured")


@pytest.mark.gpu
def test_capture_that_runs_out_of_memory_is_retried(monkeypatch):
    run_step, errors = Decoder.run_step, [torch.OutOfMemoryError()]

    def fail_in_first_capture(decoder, model):
        run_step(decoder, model)
        if errors and torch.cuda.is_current_stream_capturing():
            raise errors.pop()

    monkeypatch.setattr(Decoder, "run_step", fail_in_first_capture)
    patched, original = build_decoder_pair()
    assert_decodes_like(patched, original)
    assert list_idle_decoders(patched)[0].eager_step_count == 2


@pytest.mark.gpu
def test_tokens_cause_no_blocking_copy_or_stream_synchronization():
    patched, _ = build_decoder_pair()
    run_generate(patched)

    def set_debug_mode(input_ids, scores):
        torch.cuda.set_sync_debug_mode("error")
        return scores

    try:
        output = run_generate(
            patched, logits_processor=[set_debug_mode], do_sample=True, eos_token_id=1, min_new_tokens=6
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(output.logits) == 6

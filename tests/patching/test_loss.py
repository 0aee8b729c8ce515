"""The fused head and loss of causal language models."""

import pytest
import torch

import tileweld as tw
from tests.patching.compare import assert_close, assert_matches, build_model_pair, count_kernel_calls, run_step
from tests.patching.models import build_model, make_inputs


def assert_matches_without_logits(patched, original, arguments, dtype=torch.float32):
    with count_kernel_calls() as counts:
        actual = run_step(patched, arguments)
    assert (counts["linear_cross_entropy"], counts["cross_entropy"]) == (1, 0)
    assert_close(
        actual, {name: value for name, value in run_step(original, arguments).items() if name != "logits"}, dtype
    )


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(name, marks=pytest.mark.cpu) for name in ("gpt2", "gemma2"))]
)
def test_loss_without_logits_matches(family):
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    assert_matches_without_logits(*build_model_pair(family, dtype, keep_logits=False), make_inputs(family), dtype)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "options",
    [
        {"past_key_values": None},
        {"num_items_in_batch": 77},
        {"num_items_in_batch": torch.tensor(77)},
        {"shift_labels": make_inputs("llama", device="cpu", seed=5)["labels"]},
        {"labels": make_inputs("llama", device="cpu")["input_ids"] % 4, "ignore_index": 3},
    ],
    ids="-".join,
)
def test_loss_applies_options_with_and_without_logits(options):
    arguments = make_inputs("llama") | options
    assert assert_matches(*build_model_pair("llama"), arguments)["cross_entropy"] == 1
    assert_matches_without_logits(*build_model_pair("llama", keep_logits=False), arguments)


@pytest.mark.cpu
def test_logits_are_dropped_only_when_training_with_labels():
    patched, original = build_model_pair("llama", keep_logits=False)
    arguments = make_inputs("llama")
    assert patched(**arguments).logits is None
    assert_matches(patched, original, {"input_ids": arguments["input_ids"]})
    assert assert_matches(patched.eval(), original.eval(), arguments)["cross_entropy"] == 1
    tw.patch(patched.train(), keep_logits=True)
    assert patched(**arguments).logits is not None


@pytest.mark.cpu
def test_head_with_hook_is_called():
    models = build_model_pair("llama", keep_logits=False)
    for model in models:
        model.lm_head.register_forward_hook(lambda module, args, logits: logits * 3)
    assert assert_matches(*models, make_inputs("llama"))["cross_entropy"] == 1
    report = tw.patch(models[0], keep_logits=False)
    assert report.fused[""] == "loss"
    assert "keep_logits=False has no effect" in report.skipped[""]


@pytest.mark.cpu
def test_output_keeps_its_type_and_fields():
    patched, original = build_model_pair("gpt2")
    actual, expected = (model(**make_inputs("gpt2")) for model in (patched, original))
    assert (type(actual), list(actual)) == (type(expected), list(expected))
    as_tuple = patched(**make_inputs("gpt2"), return_dict=False)
    assert [type(item) for item in as_tuple] == [type(item) for item in expected.to_tuple()]
    truncated_inputs = make_inputs("gpt2") | {"logits_to_keep": 4, "labels": make_inputs("gpt2")["input_ids"][:, -4:]}
    assert_matches(patched, original, truncated_inputs)


@pytest.mark.cpu
def test_custom_loss_function_runs():
    models = build_model_pair("llama", keep_logits=False)
    for model in models:
        model.loss_function = lambda logits, **_: logits.square().mean()
    assert not {"cross_entropy", "linear_cross_entropy"} & set(assert_matches(*models, make_inputs("llama")))
    reason = tw.patch(models[0], keep_logits=False).skipped[""]
    assert reason == "has a custom loss_function, so keep_logits=False has no effect"


@pytest.mark.cpu
def test_report_states_when_logits_cannot_be_dropped():
    assert "keep_logits=False has no effect" in tw.patch(build_model("bert"), keep_logits=False).skipped[""]

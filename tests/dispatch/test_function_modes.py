"""A `TorchFunctionMode` sees the functions that a fused call replaces."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import tileweld as tw
from tests.cases import CASES, DEVICE
from tests.checks import assert_identical, list_operator_calls
from tests.patching.compare import assert_close, build_model_pair, run_step
from tests.patching.models import make_inputs

pytestmark = pytest.mark.cpu


class AddOffsetMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_shifted = function in (F.linear, F.gelu, F.silu, F.layer_norm, torch.addmm, torch.rsqrt, torch.matmul)
        return result + 0.25 if is_shifted else result


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_operator_falls_back_under_a_mode_but_not_under_a_default_device(case):
    tensors = case.make_inputs(m=3)

    def run_in(context):
        with context:
            return case.function(*tensors)

    assert "AddOffsetMode is active" in tw.explain(run_in, AddOffsetMode()).calls[0].fallback
    assert len(list_operator_calls(run_in, torch.device(DEVICE))) == 1


def test_repeated_call_detects_a_mode():
    x, weight = torch.randn(2, 8, 8)
    for _ in range(3):
        tw.linear(x, weight)
    with torch.device(DEVICE), AddOffsetMode():
        assert_identical([tw.linear(x, weight)], [F.linear(x, weight)])


@pytest.mark.parametrize("family", ["sequential", "gpt2", "llama", "swin"])
def test_patched_model_runs_its_original_code_under_a_mode(family):
    actual, expected = (run_step(model, make_inputs(family), AddOffsetMode) for model in build_model_pair(family))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_patched_model_stays_fused_under_a_default_device():
    model, (x,) = build_model_pair("sequential")[0], make_inputs("sequential").values()
    with torch.device(DEVICE):
        assert list_operator_calls(model, x) == ["mlp"]


def test_compiled_model_applies_a_mode():
    torch.compiler.reset()
    (patched, original), (x,) = build_model_pair("sequential"), make_inputs("sequential").values()
    compiled = torch.compile(lambda x: tw.gelu(patched(x)), fullgraph=True, backend="eager")
    compiled_original = torch.compile(lambda x: F.gelu(original(x)), fullgraph=True, backend="eager")
    with torch.device(DEVICE):
        assert list_operator_calls(compiled, x) == ["mlp", "gelu"]
    with AddOffsetMode():
        torch.testing.assert_close(compiled(x), compiled_original(x))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode_scope", ["outside", "inside"])
def test_checkpoint_recomputes_what_ran_under_a_mode(mode_scope, reentrant):
    def enter_mode(scope):
        return BaseTorchFunctionMode() if scope == mode_scope else contextlib.nullcontext()

    def run_three_times(model, x):
        x = model(x)
        with enter_mode("inside"):
            x = model(x)
        return model(x)

    gradients = []
    for model in build_model_pair("sequential"):
        x = make_inputs("sequential")["input"][:1, :2].requires_grad_()
        with enter_mode("outside"):
            loss = checkpoint(functools.partial(run_three_times, model), x, use_reentrant=reentrant).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        gradients.append({f"{name}.grad": value.grad for name, value in model.named_parameters()})
    assert_close(*gradients)

"""Compares a patched model with an unpatched copy."""

import collections
import contextlib

import pytest
import torch

import tileweld as tw
from tests.patching.models import build_model
from tileweld.dispatch.records import FallbackCall, record_calls

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")


def build_model_pair(family, *arguments, keep_logits=True, **overrides):
    """Return `(patched, original)` with equal weights."""
    patched = build_model(family, *arguments, **overrides)
    tw.patch(patched, keep_logits=keep_logits)
    return patched, build_model(family, *arguments, **overrides)


@contextlib.contextmanager
def count_kernel_calls():
    """Yield a Counter that is filled on exit with the forward calls per operator. Fail if any call fell back."""
    counts = collections.Counter()
    with record_calls() as events:
        yield counts
    assert [event for event in events if isinstance(event, FallbackCall)] == []
    counts.update(event.name for event in events if not event.name.endswith("backward"))


def run_step(model, inputs, context=contextlib.nullcontext):
    """Run forward, and backward if autograd is enabled. Return the outputs and gradients by name."""
    torch.manual_seed(2)
    model.zero_grad()
    with context():
        output = model(**inputs)
    values = {"output": output} if isinstance(output, torch.Tensor) else _collect_tensors(output)
    loss = values.get("loss")
    if loss is None:
        first_output = next(iter(values.values())).float()
        indices = torch.arange(first_output.numel(), device=first_output.device).view(first_output.shape)
        loss = (first_output * indices.cos()).mean()
    if loss.requires_grad:
        loss.backward()
    return values | {f"{name}.grad": value.grad for name, value in model.named_parameters() if value.grad is not None}


def _collect_tensors(output):
    values = {}
    for name, value in output.items():
        if isinstance(value, torch.Tensor):
            values[name] = value
        elif isinstance(value, tuple):
            values |= {f"{name}[{index}]": item for index, item in enumerate(value)}
    return values


def assert_close(actual, expected, dtype=torch.float32):
    assert list(actual) == list(expected)
    # Some gradients, such as that of k's bias, are zero except for rounding errors.
    grad_norms = [value.float().norm().item() for name, value in expected.items() if ".grad" in name]
    min_grad_norm = 0.02 * max(grad_norms, default=0)
    for name, expected_value in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (expected_value.shape, expected_value.dtype), name
        error = (actual[name].float() - expected_value.float()).norm().item()
        scale = max(expected_value.float().norm().item(), min_grad_norm if ".grad" in name else 0)
        assert error <= TOLERANCES[dtype] * scale, (name, error, scale)


def assert_matches(patched, original, inputs, dtype=torch.float32, context=contextlib.nullcontext):
    """Compare one step of both models, and return the patched model's kernel calls per operator."""
    with count_kernel_calls() as counts:
        actual = run_step(patched, inputs, context)
    assert_close(actual, run_step(original, inputs, context), dtype)
    return counts

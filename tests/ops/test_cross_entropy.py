"""Tests specific to `tw.cross_entropy`. The rules that all operators share are in tests/contract."""

import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import tileweld as tw
from tests.cases import DEVICE
from tests.checks import assert_accurate, get_saved_bytes, list_kernel_names, make_random

REDUCTIONS = ["mean", "sum", "none"]
ALL_OPTIONS = {"label_smoothing": 0.1, "softcap": 3.0, "ignore_index": 2}


def make_labels(*shape, class_count):
    return torch.randint(class_count, shape, device=DEVICE)


def _compute_reference_loss(x, target, weight=None, softcap=None, **options):
    x = x if softcap is None else softcap * torch.tanh(x / softcap)
    return F.cross_entropy(x, target, None if weight is None else weight.to(x.dtype), **options)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("options", [{}, ALL_OPTIONS], ids=["weights", "all_options"])
@pytest.mark.parametrize("shape", [(5,), (40, 77), (3, 6, 4, 5)])
def test_cross_entropy_supports_all_options(shape, options, reduction):
    class_count = shape[len(shape) > 1]
    target = (
        make_labels(*shape[:1], *shape[2:], class_count=class_count)
        if len(shape) > 1
        else torch.tensor(3, device=DEVICE)
    )
    options = options | {"weight": make_random(class_count).abs(), "reduction": reduction}
    assert_accurate(
        *(functools.partial(f, **options) for f in (tw.cross_entropy, _compute_reference_loss)),
        [make_random(*shape), target],
    )


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("row_count", [129, 2049, 17001])
def test_cross_entropy_reduces_many_rows(row_count, reduction, guarded_buffers):
    tensors = [make_random(row_count, 3, dtype=torch.float32), make_labels(row_count, class_count=3)]
    options = {"weight": make_random(3, dtype=torch.float32).abs(), "ignore_index": 1, "reduction": reduction}
    function, reference = (functools.partial(f, **options) for f in (tw.cross_entropy, _compute_reference_loss))
    assert_accurate(function, reference, tensors)
    assert ("sum_loss_blocks_kernel" in list_kernel_names(function, *tensors)) == (row_count > 2**14)


def test_cross_entropy_in_float32_saves_no_copy_of_logits():
    tensors = [make_random(9, 1001), make_labels(9, class_count=1001)]
    function = functools.partial(tw.cross_entropy, dtype=torch.float32)
    assert_accurate(function, lambda x, target: F.cross_entropy(x if x.itemsize > 4 else x.float(), target), tensors)
    assert get_saved_bytes(function, tensors) == 9 * 8 + 4


def test_cross_entropy_supports_masked_classes_and_probability_targets():
    x, target = make_random(6, 300, dtype=torch.float32), make_labels(6, class_count=20) + 280
    x[:, :280] = -torch.inf
    assert_accurate(tw.cross_entropy, F.cross_entropy, [x, target])
    x, probabilities = x[:, 280:], make_random(6, 20, dtype=torch.float32).softmax(1)
    torch.testing.assert_close(tw.cross_entropy(x, probabilities), F.cross_entropy(x, probabilities))


def test_label_smoothing_is_accurate_with_masked_label():
    x, target, weight = make_random(2, 1001, dtype=torch.float32), torch.tensor([7, 7], device=DEVICE), torch.ones(1001)
    x[:, 7], weight[7] = -1e9, 0
    options = {"weight": weight.to(DEVICE), "label_smoothing": 0.1, "reduction": "sum"}
    assert_accurate(
        *(functools.partial(f, **options) for f in (tw.cross_entropy, _compute_reference_loss)), [x, target]
    )


@pytest.mark.parametrize("label", [5, -1])
def test_cross_entropy_asserts_on_out_of_range_label(label):
    """On a GPU this runs in a subprocess, because a device-side assert destroys the CUDA context."""
    if DEVICE == "cpu":
        with pytest.raises(Exception, match="neither a class nor ignore_index"):
            tw.cross_entropy(torch.zeros(2, 5), torch.tensor([1, label]))
        return
    call = (
        f"tw.cross_entropy(torch.zeros(2, 5, device='{DEVICE}'), torch.tensor([1, {label}], device='{DEVICE}')).item()"
    )
    process = subprocess.run(
        [sys.executable, "-c", f"import torch, tileweld as tw; {call}"], capture_output=True, text=True
    )
    assert process.returncode
    assert "neither a class nor ignore_index" in process.stdout + process.stderr

"""`tw.tuned`: the autotuner and launcher on a user's Triton kernel."""

import hashlib

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import tileweld as tw
from examples.own_kernel import add_scaled
from tests.cases import DEVICE
from tileweld.autotune import cache, search
from tileweld.dispatch import records


@pytest.fixture
def quick_autotuning(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWELD_AUTOTUNE", "quick")
    monkeypatch.setenv("TILEWELD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "load_builtin_tables", dict)


def test_tuned_kernel_is_tuned_on_copies_and_cached(quick_autotuning):
    x, y = torch.randn(2, 5000, device=DEVICE)
    expected = y + 5 * x
    add_scaled(x, y, 2.0, 5000)  # in place, so tuning on the real tensors would corrupt y
    add_scaled(x, y=y, size=5000, scale=3.0)
    torch.testing.assert_close(y, expected)
    (call,) = tw.explain(add_scaled, x, y, 1.0, 4999).calls
    assert call.kernels[0].source == ("cache" if DEVICE == "cuda" else "cost model")
    with pytest.raises(ValueError, match=r"space.*BLOK"):
        tw.tuned(space={"BLOK": [1]}, grid=len, writes=["y"])(add_scaled.kernel)


def test_tuned_kernel_accepts_numpy_scalars_and_distinguishes_signed_zeros():
    x = torch.ones(100, device=DEVICE)
    for scale in (0.0, -0.0, np.float32(-1.5)):
        y = torch.full_like(x, -0.0)
        add_scaled(x, y, scale, np.int64(100))
        assert torch.equal(y.view(torch.int32), (x * scale).view(torch.int32))


@pytest.mark.gpu
def test_configuration_with_wrong_output_is_rejected(quick_autotuning):
    @tw.tuned(space={"WRITTEN": [1024, 2048, 512, 4096]}, grid=lambda arguments: 1, writes=["out"])
    @triton.jit
    def fill(out, WRITTEN: tl.constexpr):
        offsets = tl.arange(0, WRITTEN)
        tl.store(out + offsets, 1.0, offsets < 1024)

    out = torch.zeros(1024, device=DEVICE)
    with pytest.warns(search.CandidateWarning, match="WRITTEN=512"):
        fill(out)
    assert (out == 1).all()


def test_tuning_key_is_stable_across_releases():
    """Users' tuning files contain this key and hash, so a change would silently discard their entries."""

    @tw.tuned(space={"BLOCK": [256, 1024], "num_warps": [2, 4]}, grid=lambda _: 1, writes=["out"], sizes=["size"])
    @triton.jit
    def fill_value(
        out,
        mask,
        value,
        size,
        offset,
        NEGATE: tl.constexpr,
        MODE: tl.constexpr,
        COUNT: tl.constexpr,
        BLOCK: tl.constexpr,
    ):
        tl.store(out + tl.arange(0, BLOCK), value, tl.arange(0, BLOCK) < size)

    out, mask = torch.zeros(200, device=DEVICE), torch.zeros(4, 8, dtype=torch.bfloat16, device=DEVICE).T
    with records.record_calls() as calls:
        fill_value(out, mask, 2.0, 200, 3, True, "fast", 2)
    ((task, *_),) = calls[0].plan.steps
    assert task.get_tuning_key() == "fill_value 256 out=float32:row mask=bfloat16:column value NEGATE MODE=fast COUNT=2"
    if DEVICE == "cpu":
        fill_value.kernel.cache_key = "interpreted functions have no cache key"
    assert task.get_source_hash() == hashlib.sha256(fill_value.kernel.cache_key.encode()).hexdigest()[:12]

"""Tests specific to `tw.rope`. The rules that all operators share are in tests/contract."""

import pytest
import torch

import tileweld as tw
from tests.cases import apply_rope
from tests.checks import assert_accurate, list_kernel_names, make_leaves, make_random


@pytest.mark.parametrize("cos_batch", [1, 3])
@pytest.mark.parametrize("rotary_dim", [64, 24])
@pytest.mark.parametrize("cos_dtype", [torch.bfloat16, torch.float32])
def test_rope_reads_views_of_packed_qkv_without_a_copy(cos_batch, rotary_dim, cos_dtype):
    cos, sin = (make_random(cos_batch, 7, rotary_dim, dtype=cos_dtype) for _ in range(2))

    def split_heads(qkv):
        return [part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in qkv.split([6 * 64, 128, 128], -1)[:2]]

    qkv = make_random(3, 7, 640)
    q, *_ = assert_accurate(
        lambda qkv: tw.rope(*split_heads(qkv), cos, sin),
        lambda qkv: tuple(apply_rope(x, cos, sin) for x in split_heads(qkv)),
        [qkv],
    )
    assert q.transpose(1, 2).is_contiguous()
    assert list_kernel_names(tw.rope, *split_heads(qkv), cos, sin) == ["rope_kernel"]


def test_rope_falls_back_when_cos_requires_grad():
    q, k, cos, sin = make_leaves(
        [make_random(*shape, dtype=torch.float32) for shape in [(2, 3, 5, 8)] * 2 + [(1, 5, 8)] * 2]
    )
    assert "cos needs a gradient" in tw.explain(tw.rope, q, k, cos, sin).calls[0].fallback
    actual, expected = tw.rope(q, k, cos, sin)[0], apply_rope(q, cos, sin)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), cos) for result in (actual, expected)))

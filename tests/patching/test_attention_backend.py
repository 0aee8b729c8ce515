"""A patched model avoids cuDNN's attention while its shapes keep changing."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import tileweld as tw
from tests.cases import DEVICE
from tests.checks import assert_within_contract, evaluate, make_random, to_float64
from tests.patching.compare import assert_matches, build_model_pair
from tests.patching.models import VOCAB_SIZE
from tileweld.compat import attention
from tileweld.patching import attention_backend
from tileweld.patching.attention_backend import run_attention

_LENGTHS = range(9, 9 + attention_backend._INITIAL_SHAPE_COUNT)


@pytest.fixture
def backend_calls(monkeypatch):
    """Simulate an H100 on which cuDNN is the default, and list the calls of the other two backends."""
    calls = []

    def run_flash(q, k, v, dropout_p, is_causal, scale):
        calls.append("flash")
        return (F.scaled_dot_product_attention(q, k, v, None, dropout_p, is_causal, scale=scale, enable_gqa=True),)

    def run_efficient(q, k, v, bias, compute_logsumexp, dropout_p, is_causal, scale):
        calls.append("efficient")
        assert compute_logsumexp == (torch.is_grad_enabled() and q.requires_grad)
        assert (bias.shape, bias.dtype, bias.stride(-1)) == ((*q.shape[:3], k.shape[2]), q.dtype, 1)
        assert not any(stride % 8 for stride in bias.stride()[:-1])
        return (F.scaled_dot_product_attention(q, k, v, bias, dropout_p, is_causal, scale=scale),)

    monkeypatch.setattr(attention, "is_cudnn_default", lambda *tensors: True)
    _allow_both_backends(monkeypatch)
    monkeypatch.setattr(torch, "_scaled_dot_product_flash_attention", run_flash)
    monkeypatch.setattr(torch, "_scaled_dot_product_efficient_attention", run_efficient)
    return calls


def _allow_both_backends(monkeypatch):
    for name in ("can_use_flash_attention", "can_use_efficient_attention"):
        monkeypatch.setattr(cuda, name, lambda parameters: True)


def _attend(module, q):
    return run_attention(module, F.scaled_dot_product_attention, q, q, q, None, is_causal=True)


def _make_heads(length, dtype=torch.float32):
    return make_random(1, 2, length, 64, dtype=dtype).requires_grad_()


def _make_module_with_changing_shapes(attend=_attend, dtype=torch.float32):
    module = torch.nn.Identity()
    for length in _LENGTHS:
        attend(module, _make_heads(length, dtype))
    return module


@pytest.mark.cpu
def test_only_new_shapes_of_a_changing_sequence_avoid_cudnn(backend_calls):
    module = _make_module_with_changing_shapes()
    assert backend_calls == []
    for length in (20, _LENGTHS[0], 21, 20):
        _attend(module, _make_heads(length))
    assert backend_calls == ["flash"] * 3


@pytest.mark.cpu
def test_shape_that_stops_changing_returns_to_cudnn(backend_calls):
    module = _make_module_with_changing_shapes()
    for length in [20] * 40 + [_LENGTHS[0], 20]:
        _attend(module, _make_heads(length))
    assert len(backend_calls) == attention_backend._STABLE_CALL_COUNT


@pytest.mark.cpu
def test_deterministic_mode_ignores_earlier_shapes(backend_calls, monkeypatch):
    module = _make_module_with_changing_shapes()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    _attend(module, _make_heads(20))
    assert backend_calls == []


@pytest.mark.cpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_uses_the_backend_of_its_forward(backend_calls, reentrant):
    def attend(module, q):
        return checkpoint(_attend, module, q, use_reentrant=reentrant)

    module = _make_module_with_changing_shapes(attend)
    outputs = [attend(module, _make_heads(length)) for length in (_LENGTHS[0], *[20] * 40)]
    assert len(backend_calls) == 40
    for _ in range(40):  # outside a checkpoint, this makes cuDNN the shape's backend
        _attend(module, _make_heads(20))
    for output, expected_calls in zip(outputs, [[], *[["flash"]] * 40], strict=True):
        backend_calls.clear()
        output.sum().backward()
        assert backend_calls == expected_calls


@pytest.mark.cpu
def test_other_threads_keep_their_backend(backend_calls):
    def attend_in_thread(q, k, v, mask):
        thread = threading.Thread(target=F.scaled_dot_product_attention, args=(q, k, v))
        thread.start()
        thread.join()
        assert cuda.cudnn_sdp_enabled()
        return F.scaled_dot_product_attention(q, k, v)

    run_attention(_make_module_with_changing_shapes(), attend_in_thread, *[_make_heads(20)] * 3, None)
    assert backend_calls == ["flash"]


@pytest.mark.cpu
@pytest.mark.parametrize(("family", "is_padded"), [("llama", False), ("llama", True), ("bert", True)])
def test_patched_model_matches_with_either_backend(backend_calls, monkeypatch, family, is_padded):
    monkeypatch.setattr(attention_backend, "_INITIAL_SHAPE_COUNT", 0)
    tokens, mask = torch.randint(VOCAB_SIZE, (2, 11)), torch.ones(2, 11, dtype=torch.int64)
    mask[0, 7:] = not is_padded
    assert_matches(*build_model_pair(family), {"input_ids": tokens, "attention_mask": mask, "labels": tokens})
    assert backend_calls == ["efficient" if is_padded else "flash"]


@pytest.mark.cpu
def test_encoder_layer_avoids_cudnn(backend_calls, monkeypatch):
    monkeypatch.setattr(attention_backend, "_INITIAL_SHAPE_COUNT", 0)
    layer = torch.nn.TransformerEncoderLayer(64, 2, 128, dropout=0.0, batch_first=True)
    x, is_padding = make_random(2, 11, 64, dtype=torch.float32), torch.arange(11) > torch.tensor([[6], [10]])
    expected = layer(x, src_key_padding_mask=is_padding)
    tw.patch(layer)
    torch.testing.assert_close(layer(x, src_key_padding_mask=is_padding), expected)
    assert backend_calls == ["efficient"]


@pytest.mark.cpu
def test_vmap_keeps_the_default_backend(backend_calls):
    module, q = _make_module_with_changing_shapes(), make_random(3, 1, 2, 20, 64, dtype=torch.float32)
    with sdpa_kernel(SDPBackend.MATH):
        assert torch.vmap(lambda heads: _attend(module, heads))(q).shape == q.shape
    assert backend_calls == []


@pytest.mark.cpu
def test_mask_is_copied_if_misaligned_and_rejected_if_broadcast_over_keys(backend_calls):
    q, mask = _make_heads(16), make_random(1, 1, 16, 24, dtype=torch.float32)[..., 3:19]
    assert attention._to_aligned_bias(mask, q.dtype).data_ptr() % 16 == 0
    assert attention.try_attention_without_cudnn(q, q, q, mask[..., :1]) is None


def _make_mask(kind, length, dtype):
    keep = (torch.rand(2, 1, length, length, device=DEVICE) > 0.3) | torch.eye(length, device=DEVICE).bool()
    return {None: None, "boolean": keep, "additive": keep.to(dtype).log(), "broadcast": keep[:, :, :1]}[kind]


_MASK_KINDS = [None, "boolean", "additive", "broadcast"]


@pytest.mark.parametrize("mask_kind", _MASK_KINDS)
@pytest.mark.parametrize("length", [24, 27])
def test_backends_match_pytorch(request, mask_kind, length):
    if DEVICE == "cpu":
        request.getfixturevalue("backend_calls")
    mask, key_head_count = _make_mask(mask_kind, length, torch.bfloat16), 4 if mask_kind else 2
    tensors = [make_random(2, length, count, 64).transpose(1, 2) for count in (4, key_head_count, key_head_count)]
    options = {"is_causal": mask is None, "scale": 0.1, "enable_gqa": mask is None}

    def compute_expected(q, k, v):
        typed_mask = mask.to(q.dtype) if mask_kind == "additive" else mask
        return F.scaled_dot_product_attention(q, k, v, typed_mask, **options)

    grads = [make_random(2, 4, length, 64)]
    assert_within_contract(
        evaluate(lambda *qkv: attention.try_attention_without_cudnn(*qkv, mask, **options), tensors, grads),
        evaluate(compute_expected, tensors, grads),
        evaluate(compute_expected, to_float64(tensors), grads),
    )


@pytest.mark.cpu
@pytest.mark.parametrize("has_mask", [False, True])
def test_backend_calls_match_their_schemas(monkeypatch, has_mask):
    _allow_both_backends(monkeypatch)
    q = torch.empty(2, 4, 27, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
    mask = torch.empty(2, 1, 27, 27, dtype=torch.bool, device="meta") if has_mask else None
    out = attention.try_attention_without_cudnn(q, q, q, mask, 0.1, not has_mask, scale=0.1)
    assert ("Efficient" if has_mask else "Flash") in out.grad_fn.name()
    assert torch.autograd.grad(out.sum(), q)[0].shape == q.shape


@pytest.mark.gpu
@pytest.mark.parametrize("is_user_choice", [False, True])
def test_new_shape_uses_flash_attention_unless_the_user_chose_cudnn(is_user_choice):
    q = _make_heads(128, torch.bfloat16)
    if not attention.is_cudnn_default(q, q, q):
        pytest.skip("PyTorch does not select cuDNN on this GPU")
    module = _make_module_with_changing_shapes(dtype=torch.bfloat16)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if is_user_choice else contextlib.nullcontext():
        assert ("Cudnn" if is_user_choice else "Flash") in _attend(module, q).grad_fn.name()

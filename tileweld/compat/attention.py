"""Runs one backend of `scaled_dot_product_attention`. `sdpa_kernel` would change the backends of every thread."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from tileweld.sizes import round_up

_ALIGNMENT = 8  # elements: of the head size in flash attention, and of the mask's strides in efficient attention


def is_cudnn_default(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether PyTorch selects cuDNN for these tensors, without the user having disabled another backend."""
    return (
        query.is_cuda
        and cuda.flash_sdp_enabled()
        and cuda.mem_efficient_sdp_enabled()
        and cuda.math_sdp_enabled()
        and torch._fused_sdp_choice(query, key, value, enable_gqa=True) == SDPBackend.CUDNN_ATTENTION.value
    )


def may_be_recomputed() -> bool:
    """Return True in the forward pass of a checkpoint of either kind, and in its recomputation."""
    is_in_autograd_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return (
        is_in_autograd_function
        or torch._C._current_graph_task_id() != -1
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    )


def try_attention_without_cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """`scaled_dot_product_attention` by flash or else efficient attention, or None if neither supports the call."""
    if attn_mask is not None and (is_causal or not _is_supported_mask(attn_mask, key)):
        return None
    if query.shape[-1] % _ALIGNMENT or not (query.dtype == key.dtype == value.dtype and query.numel() and key.numel()):
        return None
    parameters = cuda.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    if attn_mask is None and cuda.can_use_flash_attention(parameters):
        return torch._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if query.shape[1] != key.shape[1] or not cuda.can_use_efficient_attention(parameters):
        return None
    bias = (
        None if attn_mask is None else _to_aligned_bias(attn_mask, query.dtype).expand(*query.shape[:3], key.shape[2])
    )
    inputs = (query, key, value) if bias is None else (query, key, value, bias)
    needs_logsumexp = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    return torch._scaled_dot_product_efficient_attention(
        query, key, value, bias, needs_logsumexp, dropout_p, is_causal, scale=scale
    )[0]


def _is_supported_mask(mask: Tensor, key: Tensor) -> bool:
    return type(mask) is Tensor and mask.dtype in (torch.bool, key.dtype) and mask.shape[-1:] == key.shape[2:3]


def _to_aligned_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `mask` as an additive one whose rows are contiguous and aligned."""
    key_count = mask.shape[-1]
    if mask.dtype == torch.bool:
        padded = mask.new_full((*mask.shape[:-1], round_up(key_count, _ALIGNMENT)), -torch.inf, dtype=dtype)
        return padded[..., :key_count].masked_fill_(mask, 0.0)
    if mask.stride(-1) == 1 and not any(step % _ALIGNMENT for step in (mask.storage_offset(), *mask.stride()[:-1])):
        return mask
    return F.pad(mask.contiguous(), (0, -key_count % _ALIGNMENT))[..., :key_count]

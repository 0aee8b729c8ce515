"""The operators in PyTorch. These functions define their semantics, and are the fallback for unsupported calls.

A function that implements an operator has that operator's name.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x).square(),
}
GELU_BY_APPROXIMATE = {"none": "gelu", "tanh": "gelu_tanh"}  # from F.gelu's `approximate` to a key of ACTIVATIONS


def get_activation_error(activation: object) -> str | None:
    if activation is None or activation in ACTIVATIONS:
        return None
    return f"activation must be None or one of {', '.join(ACTIVATIONS)}, not {activation!r}"


def check_activation(activation: object) -> None:
    if message := get_activation_error(activation):
        raise ValueError(message)


def apply_activation(input: Tensor, activation: str | None) -> Tensor:
    check_activation(activation)
    return input if activation is None else ACTIVATIONS[activation](input)


def gelu(input: Tensor, bias: Tensor | None, approximate: str) -> Tensor:
    return F.gelu(input if bias is None else input + bias, approximate=approximate)


def softmax(
    input: Tensor, mask: Tensor | None, dim: int, dtype: torch.dtype | None, scale: float, causal: bool, log: bool
) -> Tensor:
    if dtype is not None:
        input = input.to(dtype)
    if isinstance(scale, Tensor) or scale != 1.0:
        input = input * scale
    if mask is not None and mask.is_floating_point():
        input, mask = input + mask, None
    return (torch.log_softmax if log else torch.softmax)(apply_mask(input, mask, causal, -torch.inf), dim, dtype=dtype)


def apply_mask(input: Tensor, mask: Tensor | None, causal: bool, fill_value: float) -> Tensor:
    """Write `fill_value` where `mask` is False and, if `causal`, above the diagonal that ends at the bottom right."""
    if mask is not None:
        if mask.dtype != torch.bool:  # an integer mask could be either additive or boolean
            raise RuntimeError(f"mask must be boolean or floating point, not {mask.dtype}")
        input = torch.where(mask, input, fill_value)
    if causal and input.ndim > 1:
        query_count, key_count = input.shape[-2:]
        causal_mask = torch.ones(query_count, key_count, dtype=torch.bool, device=input.device).tril(
            key_count - query_count
        )
        input = torch.where(causal_mask, input, fill_value)
    return input


def get_feature_shape(input: Tensor) -> tuple[int, ...]:
    """Return the last dimension as a shape. A nested tensor has no `shape` attribute."""
    return (input.size(-1),) if input.is_nested else tuple(input.shape[-1:])


def norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    kind: str,
    eps: float | None,
    weight_offset: float,
) -> Tensor:
    if kind == "layer":
        return F.layer_norm(input, normalized_shape, weight, bias, eps)  # type: ignore[arg-type]
    if weight is None or not (isinstance(weight_offset, Tensor) or weight_offset):
        return F.rms_norm(input, list(normalized_shape), weight, eps)
    compute_dtype = torch.promote_types(input.dtype, torch.float32)
    scale = weight.to(compute_dtype) + weight_offset
    return F.rms_norm(input.to(compute_dtype), list(normalized_shape), scale, eps).to(input.dtype)


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None
) -> Tensor:
    out = apply_activation(F.linear(input, weight, bias), activation)
    return out if residual is None else out + residual


def rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotary_dim = cos.shape[-1]
    rotary, passthrough = heads[..., :rotary_dim], heads[..., rotary_dim:]
    rotated_half = torch.cat((-rotary[..., rotary_dim // 2 :], rotary[..., : rotary_dim // 2]), -1)
    rotated = rotary * cos.unsqueeze(-3) + rotated_half * sin.unsqueeze(-3)
    return torch.cat((rotated, passthrough), -1) if passthrough.shape[-1] else rotated


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    starts: Tensor | None,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """Write the caches, and return the output as [batch, kv_heads, group, head_dim]."""
    batch_size, kv_head_count, capacity, head_dim = k_cache.shape
    positions = positions.reshape(-1, 1, 1, 1).long()
    for cache, token in ((k_cache, k), (v_cache, v)):
        cache.scatter_(2, positions.expand(token.shape), token.to(cache.dtype))
    indices = torch.arange(capacity, device=q.device)[:, None]
    mask = indices <= positions
    if starts is not None:
        mask = mask & (indices >= torch.minimum(starts.reshape(-1, 1, 1, 1), positions))
    if window is not None:
        mask = mask & (indices > positions - window)
    # Rows outside the mask may be uninitialized.
    dtype = torch.promote_types(q.dtype, torch.float32)
    keys, values = (torch.where(mask, cache, 0.0).to(dtype) for cache in (k_cache, v_cache))
    scores = q.reshape(batch_size, kv_head_count, q.shape[1] // kv_head_count, head_dim).to(dtype) @ keys.mT
    scores = apply_softcap(scores * (head_dim**-0.5 if scale is None else scale), softcap)
    return (torch.softmax(torch.where(mask.mT, scores, -torch.inf), -1) @ values).to(q.dtype)


def apply_softcap(logits: Tensor, softcap: float | None) -> Tensor:
    if softcap is None:
        return logits
    if not softcap > 0:
        raise ValueError(f"softcap must be positive or None, not {softcap}")
    return softcap * torch.tanh(logits / softcap)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    softcap: float | None,
    dtype: torch.dtype | None,
) -> Tensor:
    if dtype is not None:
        logits, weight = logits.to(dtype), weight if weight is None else weight.to(dtype)
    logits = apply_softcap(logits, softcap)
    return F.cross_entropy(logits, target, weight, None, ignore_index, None, reduction, label_smoothing)


def compute_token_loss(compute_loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, target: Tensor) -> Tensor:
    """Apply `compute_loss`, which takes [tokens, classes], to `logits` of shape [..., classes]."""
    token_shape = logits.shape[:-1]
    has_probabilities = target.is_floating_point() and target.shape == logits.shape
    if not has_probabilities and target.shape != token_shape:
        raise ValueError(f"target has shape {list(target.shape)}, expected one label per token: {list(token_shape)}")
    flat_logits = logits.reshape(math.prod(token_shape), logits.shape[-1])
    losses = compute_loss(flat_logits, target.reshape(flat_logits.shape) if has_probabilities else target.flatten())
    return losses.view(token_shape) if losses.ndim else losses

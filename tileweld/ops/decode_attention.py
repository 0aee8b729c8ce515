"""Attention of one new token per sequence, fused with its q/k norms, RoPE and the write to the KV cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tileweld import kernels, reference
from tileweld.dispatch.dispatcher import make_dispatcher
from tileweld.dispatch.operator import Operator, format_sizes, require_int
from tileweld.ops.norm import Norm, get_norm_arguments
from tileweld.planning.plan import Plan

MAX_HEAD_DIM = 256
_HEAD_TENSORS = ("q", "k", "v", "k_cache", "v_cache")


@dataclass(eq=False)
class DecodeAttentionOperator(Operator):
    q: Tensor
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    positions: Tensor
    starts: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    q_norm_weight: Tensor | None
    q_norm_bias: Tensor | None
    k_norm_weight: Tensor | None
    k_norm_bias: Tensor | None
    q_norm_kind: str | None
    q_eps: float | None
    q_weight_offset: float
    k_norm_kind: str | None
    k_eps: float | None
    k_weight_offset: float
    scale: float | None
    window: int | None
    softcap: float | None
    name = "decode_attention"
    mutated_inputs = ("k_cache", "v_cache")

    @property
    def _norms(self) -> list[Norm | None]:
        q_fields = self.q_norm_weight, self.q_norm_bias, self.q_norm_kind, self.q_eps, self.q_weight_offset
        k_fields = self.k_norm_weight, self.k_norm_bias, self.k_norm_kind, self.k_eps, self.k_weight_offset
        return [None if fields[2] is None else Norm._make(fields) for fields in (q_fields, k_fields)]

    def _get_token_views(self) -> list[Any]:
        """Return q, k, v, cos and sin, each with a dimension for the one token."""
        heads = [view[:, :, None] if view.ndim == 3 else view for view in (self.q, self.k, self.v)]
        return [*heads, *(view if view is None or view.ndim == 3 else view[:, None] for view in (self.cos, self.sin))]

    def compute_reference(self) -> Tensor:
        if message := self._find_invalid_argument():  # before either cache is written
            raise RuntimeError(message)
        q, k, v, cos, sin = self._get_token_views()
        with torch.autocast(q.device.type, enabled=False):
            q, k = map(_compute_reference_norm, (q, k), self._norms)
            if cos is not None:
                q, k = reference.rope(q, cos, sin), reference.rope(k, cos, sin)
            tensors = q.to(self.q.dtype), k, v, self.k_cache, self.v_cache, self.positions, self.starts
            out = reference.decode_attention(*tensors, self.scale, self.window, self.softcap)
        return out.reshape(self.q.shape)

    def _find_invalid_argument(self) -> str | None:
        q, k_cache = self.q, self.k_cache
        if not (q.ndim == 3 or (q.ndim == 4 and q.shape[2] == 1)):
            return f"q has shape {format_sizes(q.shape)}, expected [batch, heads, 1, head_dim], with or without the 1"
        batch_size, head_count, head_dim = q.shape[0], q.shape[1], q.shape[-1]
        if k_cache.ndim != 4 or k_cache.shape[1] == 0 or head_count % k_cache.shape[1]:
            expected = "[batch, kv_heads, capacity, head_dim], where kv_heads divides the heads of q"
            return f"k_cache has shape {format_sizes(k_cache.shape)}, expected {expected}"
        token_shape = batch_size, k_cache.shape[1], *q.shape[2:]
        norm_names = "q_norm_weight", "q_norm_bias", "k_norm_weight", "k_norm_bias"
        shapes = {
            "k_cache": (batch_size, *k_cache.shape[1:3], head_dim),
            "v_cache": k_cache.shape,
            **dict.fromkeys(("k", "v"), token_shape),
            **dict.fromkeys(norm_names, (head_dim,)),
        }
        messages = [
            self.check_dtype_and_device((*_HEAD_TENSORS, "cos", "sin", *norm_names), same_dtype=False),
            *(self.check_shape(name, shape) for name, shape in shapes.items()),
            *map(self._check_indices, ("positions", "starts")),
            *map(self._check_cache_strides, self.mutated_inputs),
            self._check_angles(),
            self._check_options(),
            *(norm.check_arguments() for norm in self._norms if norm is not None),
        ]
        return next((message for message in messages if message), None)

    def _check_indices(self, name: str) -> str | None:
        if (indices := getattr(self, name)) is None:
            return None
        if indices.dtype not in (torch.int32, torch.int64):
            return f"{name} is {indices.dtype}, expected torch.int32 or torch.int64"
        if indices.device != self.q.device:
            return f"{name} is on {indices.device} but q is on {self.q.device}"
        return None if indices.ndim <= 1 and indices.numel() == 1 else self.check_shape(name, self.q.shape[:1])

    def _check_cache_strides(self, name: str) -> str | None:
        cache = getattr(self, name)
        if any(stride == 0 and size > 1 for size, stride in zip(cache.shape, cache.stride(), strict=True)):
            return f"{name} has strides {format_sizes(cache.stride())}, but a broadcast tensor cannot be written"
        return None

    def _check_angles(self) -> str | None:
        if self.cos is None or self.sin is None:
            return None if self.cos is None and self.sin is None else "cos and sin must both be tensors or both be None"
        shape = self.cos.shape
        has_one_token = len(shape) == 2 or (len(shape) == 3 and shape[1] == 1)
        has_valid_rows = has_one_token and (shape[0] == 1 or shape[0] == self.q.shape[0])
        if not has_valid_rows or shape[-1] > self.q.shape[-1] or shape[-1] % 2:
            return f"cos has shape {format_sizes(shape)}, expected [batch or 1, 1, an even number up to head_dim]"
        return self.check_shape("sin", shape)

    def _check_options(self) -> str | None:
        if self.scale is not None and not isinstance(self.scale, int | float):
            return f"scale is a {type(self.scale).__name__}, expected a float or None"
        if self.window is not None and not (isinstance(self.window, int) and self.window > 0):
            return f"window is {self.window!r}, expected a positive int or None"
        if self.softcap is not None and not (isinstance(self.softcap, int | float) and self.softcap > 0):
            return f"softcap is {self.softcap!r}, expected a positive float or None"
        return None

    def check_arguments(self) -> str | None:
        if message := self._find_invalid_argument():
            return message
        if self.q.shape[-1] > MAX_HEAD_DIM:
            return f"q has heads of {format_sizes(self.q.shape[-1])} features, but the kernels support {MAX_HEAD_DIM}"
        return self.check_dtype_and_device(_HEAD_TENSORS, same_dtype=True)

    def allocate_outputs(self, training: bool) -> list[Tensor]:
        return [self.q.new_empty(self.q.shape)]

    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        q, k, v, *angles = self._get_token_views()
        batch_size, kv_head_count, capacity, head_dim = self.k_cache.shape
        scale = int(head_dim) ** -0.5 if self.scale is None else float(self.scale)
        softcap = None if self.softcap is None else float(self.softcap)
        cos, sin = (
            view if view is None else view[:, None].expand(batch_size, kv_head_count, -1, -1) for view in angles
        )
        q_norm, k_norm = (norm and norm.plan_row_norm(plan, ()) for norm in self._norms)
        task = kernels.attention.DecodeAttentionTask(
            q=q.view(batch_size, kv_head_count, -1, head_dim),
            k=k,
            v=v,
            k_cache=self.k_cache,
            v_cache=self.v_cache,
            positions=self.positions.expand(batch_size),
            starts=None if self.starts is None else self.starts.expand(batch_size),
            cos=cos,
            sin=sin,
            q_norm=q_norm,
            k_norm=k_norm,
            options=kernels.attention.AttentionOptions(scale, softcap, self.window),
            out=outputs[0].view(batch_size, kv_head_count, -1, head_dim),
            written_keys=self.k_cache[:, :, capacity - 1 :],
            written_values=self.v_cache[:, :, capacity - 1 :],
        )
        plan.add_task(task)


def _compute_reference_norm(heads: Tensor, norm: Norm | None) -> Tensor:
    """Normalize in float32 or wider, so that the parameters may have any dtype."""
    if norm is None:
        return heads
    dtype = torch.promote_types(heads.dtype, torch.float32)
    weight, bias = (None if parameter is None else parameter.to(dtype) for parameter in norm[:2])
    return reference.norm(heads.to(dtype), heads.shape[-1:], weight, bias, *norm[2:]).to(heads.dtype)


_decode_attention = make_dispatcher(DecodeAttentionOperator)


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    *,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    starts: Tensor | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
) -> Tensor:
    """Write `k` and `v` to the caches at `positions`, and return the attention of `q` to them and to earlier keys.

    `q`, `k` and `v` are [batch, heads, 1, head_dim], and the caches are [batch, kv_heads, capacity, head_dim]. `q` and
    `k` first pass through their norms and then RoPE. A sequence attends to its last `window` keys, from `starts` on.
    """
    q_arguments, k_arguments = get_norm_arguments(q_norm), get_norm_arguments(k_norm)
    tensors = q, k, v, k_cache, v_cache, positions, starts, cos, sin, *q_arguments[:2], *k_arguments[:2]
    window = None if window is None else require_int("window", window)
    return _decode_attention(tensors, (*q_arguments[2:], *k_arguments[2:], scale, window, softcap))[0]

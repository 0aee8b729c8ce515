"""The RoPE kernel.

With the rotated features of a head split into halves:  y1 = x1 cos1 - x2 sin1,  y2 = x2 cos2 + x1 sin2.
The gradient is the same map with (sin1, sin2) replaced by (-sin2, -sin1).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tileweld.kernels.common import tiles


class HeadTensor(NamedTuple):
    """A [batch, heads, seq_len, head_dim] tensor as a kernel argument."""

    pointer: Any
    batch_stride: int
    head_stride: int
    token_stride: int
    feature_stride: int


class RopeSizes(NamedTuple):
    num_tokens: int  # batch * seq_len
    seq_len: int
    num_q_heads: int
    num_k_heads: int
    half_dim: int  # half the number of rotated features
    head_dim: int


class TokenTile(NamedTuple):
    """One program's tokens, as [BLOCK_M, 1] tensors."""

    batch_index: Any
    position: Any
    mask: Any


@triton.jit
def _get_addresses(tensor: "HeadTensor", tokens: "TokenTile", head: "tl.tensor", features: "tl.tensor") -> "tl.tensor":
    token_offsets = tokens.batch_index * tensor.batch_stride + tokens.position * tensor.token_stride
    return tensor.pointer + (token_offsets + head * tensor.head_stride + features * tensor.feature_stride)


@triton.jit
def _get_features(BLOCK_N: tl.constexpr) -> "tl.tensor":
    return tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]


@triton.jit
def _rotate_heads(
    input: "HeadTensor",
    out: "HeadTensor",
    coefficients: "tuple",
    tokens: "TokenTile",
    first_head: "tl.tensor",
    num_heads: "tl.tensor",
    sizes: "RopeSizes",
    BLOCK_H: tl.constexpr,
    BLOCK_UNROTATED: tl.constexpr,
) -> None:
    cos1, cos2, sin1, sin2 = coefficients
    features = _get_features(cos1.shape[1])
    halves = ()
    for i in tl.static_range(BLOCK_H):  # issue all loads before the first store
        mask = tokens.mask & (features < sizes.half_dim) & (first_head + i < num_heads)
        for half in tl.static_range(2):
            halves += (tl.load(_get_addresses(input, tokens, first_head + i, half * sizes.half_dim + features), mask),)
    dtype: tl.constexpr = out.pointer.dtype.element_ty
    for i in tl.static_range(BLOCK_H):
        head = first_head + i
        mask = tokens.mask & (features < sizes.half_dim) & (head < num_heads)
        x1, x2 = halves[2 * i].to(tl.float32), halves[2 * i + 1].to(tl.float32)
        tl.store(_get_addresses(out, tokens, head, features), (x1 * cos1 - x2 * sin1).to(dtype), mask)
        tl.store(_get_addresses(out, tokens, head, sizes.half_dim + features), (x2 * cos2 + x1 * sin2).to(dtype), mask)
        if BLOCK_UNROTATED > 0:
            unrotated = 2 * sizes.half_dim + _get_features(BLOCK_UNROTATED)
            copy_mask = tokens.mask & (unrotated < sizes.head_dim) & (head < num_heads)
            x = tl.load(_get_addresses(input, tokens, head, unrotated), copy_mask).to(tl.float32)
            tl.store(_get_addresses(out, tokens, head, unrotated), x.to(dtype), copy_mask)


@triton.jit
def rope_kernel(
    q: "HeadTensor | None",
    q_out: "HeadTensor | None",
    k: "HeadTensor | None",
    k_out: "HeadTensor | None",
    cos: "HeadTensor",
    sin: "HeadTensor",
    sizes: "RopeSizes",
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_UNROTATED: tl.constexpr,
    BACKWARD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program rotates BLOCK_H heads of BLOCK_M tokens, of q or of k, and copies their unrotated features.

    It moves each byte of those heads once. `cos` and `sin` are read once per group of heads, mostly from L2.
    """
    tiles.wait_for_dependencies(USE_PDL)
    num_q_groups = tl.cdiv(sizes.num_q_heads, BLOCK_H)
    num_groups = num_q_groups + tl.cdiv(sizes.num_k_heads, BLOCK_H)
    group = tl.program_id(0) % num_groups
    flat_index = tl.program_id(0) // num_groups * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    tokens = TokenTile(flat_index // sizes.seq_len, flat_index % sizes.seq_len, flat_index < sizes.num_tokens)
    features = _get_features(BLOCK_HALF)
    mask = tokens.mask & (features < sizes.half_dim)
    cos1 = tl.load(_get_addresses(cos, tokens, 0, features), mask).to(tl.float32)
    cos2 = tl.load(_get_addresses(cos, tokens, 0, sizes.half_dim + features), mask).to(tl.float32)
    sin1 = tl.load(_get_addresses(sin, tokens, 0, features), mask).to(tl.float32)
    sin2 = tl.load(_get_addresses(sin, tokens, 0, sizes.half_dim + features), mask).to(tl.float32)
    coefficients = (cos1, cos2, -sin2, -sin1) if BACKWARD else (cos1, cos2, sin1, sin2)
    if q is not None:
        if group < num_q_groups:
            q_head = group * BLOCK_H
            _rotate_heads(q, q_out, coefficients, tokens, q_head, sizes.num_q_heads, sizes, BLOCK_H, BLOCK_UNROTATED)
    if k is not None:
        if group >= num_q_groups:
            k_head = (group - num_q_groups) * BLOCK_H
            _rotate_heads(k, k_out, coefficients, tokens, k_head, sizes.num_k_heads, sizes, BLOCK_H, BLOCK_UNROTATED)

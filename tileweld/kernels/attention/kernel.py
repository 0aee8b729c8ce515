"""The decode attention kernels. The query heads that share a KV head are the rows of one MMA tile."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tileweld.kernels.common import tiles
from tileweld.kernels.common.activations import exp, tanh
from tileweld.kernels.common.tiles import Matrix, Vector
from tileweld.kernels.norm import rows as norm_rows
from tileweld.kernels.norm.rows import RowNorm


class SoftmaxState(NamedTuple):
    """The online softmax of some keys, as tiles or as the Matrix of each. A row is a query head."""

    acc: Any  # the sum of exp(score - row_max) * value
    row_max: Any
    denominator: Any


class AttentionOptions(NamedTuple):
    scale: float
    softcap: float | None
    window: int | None
    trailing_constant: None = None  # Triton 3.6 can lose the constants of an inner tuple that no constant follows


@triton.jit
def _load_new_heads(
    heads: "Matrix",
    norm: "RowNorm | None",
    cos: "Matrix | None",
    sin: "Matrix | None",
    batch_coords: "tuple",
    rows: "tl.tensor",
    cols: "tl.tensor",
    HAS_NORM: tl.constexpr,  # Triton 3.6 cannot compare a tuple that holds None
) -> "tl.tensor":
    """Return heads of q or k after their norm and RoPE, rounded to their dtype, with zeros out of bounds."""
    bounds_mask = tiles.get_bounds_mask(heads, rows, cols)
    x = tiles.load(heads, batch_coords, rows, cols)
    if HAS_NORM:
        mean, m2 = norm_rows.compute_moments(x, bounds_mask, tl.cast(heads.cols, tl.float32), heads, norm)
        rstd = norm_rows.compute_rstd(m2, heads, norm)
        x = norm_rows.normalize_tile(x, mean, rstd, norm_rows.load_affine(norm, cols))
    if cos is not None:
        half_dim = cos.cols // 2
        paired_cols = tl.where(cols < half_dim, cols + half_dim, cols - half_dim)
        paired = tiles.load(heads, batch_coords, rows, paired_cols)
        if HAS_NORM:
            paired = norm_rows.normalize_tile(paired, mean, rstd, norm_rows.load_affine(norm, paired_cols))
        paired = tl.where(cols[None, :] < half_dim, -paired, paired)
        cos_row = tiles.load(cos, batch_coords, tl.arange(0, 1), cols)
        sin_row = tiles.load(sin, batch_coords, tl.arange(0, 1), cols)
        x = tl.where(cols[None, :] < cos.cols, x * cos_row + paired * sin_row, x)
    return tl.where(bounds_mask, x, 0.0).to(heads.pointer.dtype.element_ty)


@triton.jit
def _scale_scores(scores: "tl.tensor", options: "AttentionOptions") -> "tl.tensor":
    scores *= options.scale
    if options.softcap is not None:
        scores = options.softcap * tanh(scores * tl.div_rn(1.0, options.softcap))[0]
    return scores


@triton.jit
def _get_shift(row_max: "tl.tensor") -> "tl.tensor":
    """Return what to subtract from the scores. While all are -inf, subtracting their maximum would give NaN."""
    return tl.where(row_max == -float("inf"), 0.0, row_max)


@triton.jit
def _add_cached_keys(
    state: "SoftmaxState",
    query: "tl.tensor",
    keys: "tl.tensor",
    values: "tl.tensor",
    key_mask: "tl.tensor",
    options: "AttentionOptions",
) -> "SoftmaxState":
    PRECISION: tl.constexpr = "ieee" if query.dtype == tl.float32 else None
    scores = _scale_scores(tl.dot(query, tl.trans(keys), input_precision=PRECISION), options)
    scores = tl.where(key_mask[None, :], scores, -float("inf"))
    row_max = tl.maximum(state.row_max, tl.max(scores, 1))
    correction = exp(state.row_max - _get_shift(row_max))
    weights = exp(scores - _get_shift(row_max)[:, None])
    if query.dtype == tl.float32:  # one long chain of additions would lose accuracy
        acc = tl.fma(state.acc, correction[:, None], tl.dot(weights, values, input_precision=PRECISION))
    else:
        acc = tl.dot(weights.to(values.dtype), values, state.acc * correction[:, None])
    return SoftmaxState(acc, row_max, state.denominator * correction + tl.sum(weights, 1))


@triton.jit
def _load_key_range(
    positions: "Vector",
    starts: "Vector | None",
    cache: "Matrix",
    options: "AttentionOptions",
    split: "tuple",
    BLOCK_N: tl.constexpr,
) -> "tuple":
    """Return whether the position is in `cache`, the position or else 0, and the split's range of earlier keys.

    The loads are volatile, because those before the wait for the previous kernel must not serve those after it.
    """
    sequence_index, split_index, split_count = split
    position = tl.load(positions.pointer + sequence_index * positions.stride, volatile=True)
    is_in_cache = (position >= 0) & (position < cache.rows)
    position = tl.where(is_in_cache, position, 0)
    if starts is None:
        start = tl.zeros_like(position)
    else:
        start = tl.load(starts.pointer + sequence_index * starts.stride, volatile=True)
    if options.window is not None:
        start = tl.maximum(start, position - options.window + 1)
    start, position = tl.minimum(tl.maximum(start, 0), position).to(split_count.dtype), position.to(split_count.dtype)
    split_size = tl.cdiv(tl.cdiv(position - start, split_count), BLOCK_N) * BLOCK_N
    start += split_index * split_size
    return is_in_cache, position, start, tl.minimum(start + split_size, position)


@triton.jit
def _prefetch_rows(
    cache: "Matrix", batch_coords: "tuple", rows: "tl.tensor", row_mask: "tl.tensor", BLOCK_D: tl.constexpr
) -> None:
    """Prefetch each 128-byte line of the rows into L2."""
    LINE_SIZE: tl.constexpr = 1024 // cache.pointer.dtype.element_ty.primitive_bitwidth
    cols = tl.arange(0, (BLOCK_D + LINE_SIZE - 1) // LINE_SIZE) * LINE_SIZE
    mask = (row_mask[:, None] & (cols < cache.cols)[None, :]).to(tl.int32)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0",
        "=r,l,r",
        [tiles.get_addresses(cache, batch_coords, rows, cols), mask],
        tl.int32,
        False,
        1,
    )


@triton.jit
def decode_attention_kernel(
    q: "Matrix",
    k: "Matrix",
    v: "Matrix",
    k_cache: "Matrix",
    v_cache: "Matrix",
    positions: "Vector",
    starts: "Vector | None",
    cos: "Matrix | None",
    sin: "Matrix | None",
    q_norm: "RowNorm | None",
    k_norm: "RowNorm | None",
    out: "Matrix | None",
    partials: "SoftmaxState | None",
    options: "AttentionOptions",
    batch_sizes: "tuple",
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    HAS_Q_NORM: tl.constexpr,
    HAS_K_NORM: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program attends BLOCK_M query heads of one KV head to one split of a sequence's cached keys.

    `batch_sizes` is (sequences, KV heads, splits). The program reads its split of both caches once. The first split
    also takes the new token, from registers, and writes it to the caches, where no program reads it. With several
    splits it stores `partials`, and otherwise `out`.
    """
    sequence_count, kv_head_count, split_count = batch_sizes
    head_index, split_index = tl.program_id(0) // split_count, tl.program_id(0) % split_count
    sequence_index, batch_coords = head_index // kv_head_count, (head_index, (sequence_count, kv_head_count))
    rows, cols = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    split = (sequence_index, split_index, split_count)
    if USE_PDL:  # the previous kernel may still write `positions`, which at worst prefetches other keys
        _, _, start, stop = _load_key_range(positions, starts, k_cache, options, split, BLOCK_N)
        key_indices = start + tl.arange(0, 2 * BLOCK_N)
        _prefetch_rows(k_cache, batch_coords, key_indices, key_indices < stop, BLOCK_D)
        _prefetch_rows(v_cache, batch_coords, key_indices, key_indices < stop, BLOCK_D)
    tiles.wait_for_dependencies(USE_PDL)

    is_in_cache, position, start, stop = _load_key_range(positions, starts, k_cache, options, split, BLOCK_N)
    tl.device_assert(is_in_cache, "tileweld: positions has an index that is negative or exceeds the caches")

    query = _load_new_heads(q, q_norm, cos, sin, batch_coords, rows, cols, HAS_Q_NORM)
    key = _load_new_heads(k, k_norm, cos, sin, batch_coords, tl.arange(0, 1), cols, HAS_K_NORM)
    value = tiles.load(v, batch_coords, tl.arange(0, 1), cols)
    if is_in_cache & (split_index == 0) & (tl.program_id(1) == 0):
        tiles.store(k_cache, batch_coords, position + tl.arange(0, 1), cols, key)
        tiles.store(v_cache, batch_coords, position + tl.arange(0, 1), cols, value)
    score = _scale_scores(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), options)
    row_max = tl.where(split_index == 0, score, -float("inf"))
    weight = exp(row_max - _get_shift(row_max))
    state = SoftmaxState(weight[:, None] * tl.where(split_index == 0, value, 0.0), row_max, weight)

    for first_key in range(start, stop, BLOCK_N):
        indices = first_key + tl.arange(0, BLOCK_N)
        load_mask = (indices < stop)[:, None] & (cols < k_cache.cols)[None, :]
        keys = tl.load(tiles.get_addresses(k_cache, batch_coords, indices, cols), load_mask, 0.0)
        values = tl.load(tiles.get_addresses(v_cache, batch_coords, indices, cols), load_mask, 0.0)
        state = _add_cached_keys(state, query, keys, values, indices < stop, options)

    if partials is None:
        tiles.store(out, batch_coords, rows, cols, tl.div_rn(state.acc, state.denominator[:, None]))
    else:
        split_coords = (tl.program_id(0), batch_sizes)
        tiles.store(partials.acc, split_coords, rows, cols, state.acc)
        tiles.store(partials.row_max, split_coords, rows, tl.arange(0, 1), state.row_max[:, None])
        tiles.store(partials.denominator, split_coords, rows, tl.arange(0, 1), state.denominator[:, None])


@triton.jit
def merge_attention_splits_kernel(
    partials: "SoftmaxState",
    out: "Matrix",
    batch_sizes: "tuple",
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program reads BLOCK_N features of one query head from all splits, which are the rows, and stores `out`."""
    batch_coords = (tl.program_id(0), batch_sizes)
    rows, cols = tl.arange(0, BLOCK_M), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    tiles.wait_for_dependencies(USE_PDL)
    row_max = tiles.load(partials.row_max, batch_coords, rows, tl.arange(0, 1))
    row_max = tl.where(rows[:, None] < partials.acc.rows, row_max, -float("inf"))
    weights = exp(row_max - tl.max(row_max, 0)[None, :])
    denominator = tl.sum(weights * tiles.load(partials.denominator, batch_coords, rows, tl.arange(0, 1)), 0)
    acc = tl.sum(weights * tiles.load(partials.acc, batch_coords, rows, cols), 0)
    tiles.store(out, batch_coords, tl.arange(0, 1), cols, tl.div_rn(acc, denominator)[None, :])

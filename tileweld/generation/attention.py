"""The cache, mask and attention function with which an unchanged transformers model calls `decode_attention`.

The cache and the mask function return descriptions instead of tensors. A model that computes anything else with its
keys or its mask therefore raises an exception, and does not get a wrong result.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tileweld.dispatch.key import get_autocast_dtype

IMPLEMENTATION_NAME = "tileweld_decode"
# transformers passes these to every attention function. The mask holds the window.
_IGNORED_ARGUMENTS = frozenset(
    ("position_ids", "position_embeddings", "sliding_window", "is_causal", "use_cache", "return_dict", "logits_to_keep")
)
_MIN_CHECKED_KEY_COUNT = 2**16


@dataclass(eq=False)
class DecodeMask:
    window: int | None
    function: Callable[..., Tensor]  # from (batch, head, query and key indices) to whether the key is visible

    def check_function(self) -> None:
        """Raise unless a query at a large index attends to exactly its last `window` keys, unlike in a chunked mask."""
        query_index = torch.tensor(max(_MIN_CHECKED_KEY_COUNT, 2 * (self.window or 0)), device="cpu")
        if self.window is not None:
            query_index -= query_index % self.window  # the start of a chunk
        key_indices, zero = torch.arange(int(query_index) + 2, device="cpu"), torch.zeros_like(query_index)
        expected = (key_indices <= query_index) & (key_indices > query_index - (self.window or len(key_indices)))
        if not torch.equal(self.function(zero, zero, query_index, key_indices), expected):
            raise NotImplementedError("the attention mask is neither causal nor a sliding window")


@dataclass(eq=False)
class KvPlaceholder:
    """The placeholder for both the keys and the values that a layer's cache would return."""

    cache: "DecodeCache"
    layer_index: int
    k: Tensor
    v: Tensor


class DecodeCache(ABC):
    """The part of transformers' `Cache` that a model's `forward` uses."""

    is_compileable = True
    is_sliding = (False, True)  # transformers looks up one layer of each kind, to pass its index to `get_mask_sizes`

    def __init__(self, length: Tensor, applies_softcap: bool) -> None:
        self.length, self.applies_softcap = length, applies_softcap

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        """Return a tensor, as a static cache does, because a CUDA graph would keep the first value of an int."""
        return self.length

    get_query_offset = get_seq_length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0

    def update(
        self, k: Tensor, v: Tensor, layer_idx: int, /, *args: Any, **kwargs: Any
    ) -> tuple[KvPlaceholder, KvPlaceholder]:
        placeholder = KvPlaceholder(self, layer_idx, k, v)
        return placeholder, placeholder

    @abstractmethod
    def attend(self, layer_index: int, q: Tensor, k: Tensor, v: Tensor, mask: DecodeMask, **options: Any) -> Tensor:
        """Append `k` and `v` to the layer, and return the attention of `q`. `options` go to `decode_attention`."""


@functools.cache
def register_implementation() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(IMPLEMENTATION_NAME, _run_attention)
    AttentionMaskInterface.register(IMPLEMENTATION_NAME, _make_mask)


def _make_mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **options: Any) -> DecodeMask:
    if options.get("use_vmap"):
        raise NotImplementedError("the model adds an overlay to the attention mask")
    return DecodeMask(local_size, mask_function)


def _run_attention(
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    prologue: dict[str, Any] | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """`prologue` holds the norms and the RoPE that a fused attention module has left to the kernel."""
    if type(key) is not KvPlaceholder or value is not key or type(attention_mask) is not DecodeMask:
        raise NotImplementedError(f"{type(module).__name__} does not attend directly to the cache with a standard mask")
    for name, argument in (arguments | {"dropout": dropout or None}).items():
        if name not in _IGNORED_ARGUMENTS and argument is not None and argument is not False:
            raise NotImplementedError(f"{type(module).__name__} passes {name} to its attention function")
    heads = query, key.k, key.v
    if (dtype := get_autocast_dtype(query)) is not None:
        heads = query.to(dtype), key.k.to(dtype), key.v.to(dtype)
    options = {"scale": scaling, "softcap": softcap if key.cache.applies_softcap else None, **(prologue or {})}
    return key.cache.attend(key.layer_index, *heads, attention_mask, **options).transpose(1, 2), None

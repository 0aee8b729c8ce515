"""Attention of one new token per sequence to a KV cache, with its norms, RoPE and cache write."""

from tileweld.kernels.attention.kernel import AttentionOptions
from tileweld.kernels.attention.task import DecodeAttentionTask

__all__ = ["AttentionOptions", "DecodeAttentionTask"]

"""Rotary position embedding of queries and keys, in one launch."""

from tileweld.kernels.rope.task import RopeTask

__all__ = ["RopeTask"]

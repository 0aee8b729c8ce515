"""Kahan summation of float32 accumulators."""

import triton
import triton.language as tl


@triton.jit
def is_finite(tile: "tl.tensor") -> "tl.tensor":
    return tl.abs(tile) < float("inf")


@triton.jit
def add_compensated(acc: "tl.tensor", addend: "tl.tensor") -> "tuple":
    """Return acc + addend, and its rounding error, which the caller includes in the next `addend`."""
    compensation = addend - (acc + addend - acc)
    return acc + addend, tl.where(is_finite(compensation), compensation, 0.0)

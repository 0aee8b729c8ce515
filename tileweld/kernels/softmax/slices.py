"""The arithmetic of all softmax kernels, on a slice of BLOCK_N columns.

Both directions reduce each row to (row_max, row_sum) and then map its elements. In forward these statistics are max(x)
and sum(exp(x - row_max)). In backward they are 0 and sum(dy * y), or sum(dy) for log-softmax.

    softmax      y = exp(x - row_max) / row_sum        dx = y * (dy - row_sum)
    log-softmax  y = x - row_max - log(row_sum)        dx = dy - exp(y) * row_sum
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tileweld.kernels.common.activations import exp
from tileweld.kernels.softmax.addressing import RowTile, SoftmaxOperands, get_window, load_window, store_window


class SliceRegisters(NamedTuple):
    """What stays in registers between the reduction and the map."""

    value: Any  # forward: exp(x - slice_max), or x for log-softmax; backward: y
    dy: Any  # unused in forward
    slice_max: Any


@triton.jit
def get_safe_max(row_max: "tl.tensor") -> "tl.tensor":
    """Replace -inf with 0. A fully masked slice must add 0 to its row's sum, but -inf - -inf is NaN."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def rescale_sum(row_sum: "tl.tensor", old_max: "tl.tensor", new_max: "tl.tensor") -> "tl.tensor":
    return row_sum * exp(old_max - get_safe_max(new_max))


@triton.jit
def merge_statistics(max_a: "tl.tensor", sum_a: "tl.tensor", max_b: "tl.tensor", sum_b: "tl.tensor") -> "tuple":
    """Return (row_max, row_sum) of two slices together, as in online softmax."""
    row_max = tl.maximum(max_a, max_b)
    return row_max, rescale_sum(sum_a, max_a, row_max) + rescale_sum(sum_b, max_b, row_max)


@triton.jit
def make_empty_registers(BLOCK_N: tl.constexpr) -> "SliceRegisters":
    """Return the initial value of a loop variable that `reduce_slice` assigns for one row."""
    zeros = tl.zeros((1, BLOCK_N), tl.float32)
    return SliceRegisters(zeros, zeros, tl.zeros((1,), tl.float32))


@triton.jit
def reduce_slice(
    operands: "SoftmaxOperands",
    tile: "RowTile",
    start: "tl.tensor",
    BLOCK_N: tl.constexpr,
    IS_EDGE: tl.constexpr = False,
) -> "tuple":
    """Load the BLOCK_N columns from `start`, and return (registers, slice_max, slice_sum)."""
    window = get_window(operands, tile, start, BLOCK_N, IS_EDGE)
    valid_mask = window.valid_mask
    if operands.grad_output is None:
        x = load_window(operands, operands.input, tile, window, float("-inf")).to(tl.float32)
        if operands.scale is not None:
            x *= operands.scale
        if operands.mask is not None:
            mask = load_window(operands, operands.mask, tile, window, 0)
            if mask.dtype.is_int():
                valid_mask &= mask != 0
            else:
                x += mask.to(tl.float32)
        if (operands.causal or operands.align_rows) or (operands.scale is not None or operands.mask is not None):
            x = tl.where(valid_mask, x, float("-inf"))
        slice_max = tl.max(x, 1)
        numerator = exp(x - get_safe_max(slice_max)[:, None])
        slice_sum = tl.sum(numerator, 1)
        registers = SliceRegisters(x if operands.log else numerator, numerator, slice_max)
    else:
        y = load_window(operands, operands.input, tile, window, 0.0).to(tl.float32)
        dy = load_window(operands, operands.grad_output, tile, window, 0.0).to(tl.float32)
        if operands.causal:
            dy = tl.where(valid_mask, dy, 0.0)
        terms = dy if operands.log else dy * y
        slice_sum = tl.sum(tl.where(valid_mask, terms, 0.0) if operands.align_rows else terms, 1)
        slice_max = tl.zeros_like(slice_sum)
        registers = SliceRegisters(y, dy, slice_max)
    return registers, slice_max, slice_sum


@triton.jit
def _map_window(
    operands: "SoftmaxOperands",
    tile: "RowTile",
    start: "tl.tensor",
    registers: "SliceRegisters",
    row_max: "tl.tensor",
    row_sum: "tl.tensor",
    IS_EDGE: tl.constexpr,
) -> None:
    window = get_window(operands, tile, start, registers.value.shape[1], IS_EDGE)
    if operands.grad_output is None:
        if operands.log:
            result = registers.value - row_max[:, None] - tl.log(row_sum)[:, None]
        else:
            result = registers.value * rescale_sum(1.0 / row_sum, registers.slice_max, row_max)[:, None]
    else:
        y, dy = registers.value, registers.dy
        result = dy - exp(y) * row_sum[:, None] if operands.log else y * (dy - row_sum[:, None])
        # Masked logits get a gradient of exactly 0, even in a fully masked row, whose y is NaN.
        valid_mask = window.valid_mask
        if operands.mask is not None:
            valid_mask &= load_window(operands, operands.mask, tile, window, 0) != 0
        if operands.causal or operands.mask is not None:
            result = tl.where(valid_mask, result, 0.0)
        store_window(operands, operands.unscaled_grad, tile, window, result)
        if operands.scale is not None:
            result *= operands.scale
    store_window(operands, operands.out, tile, window, result)


@triton.jit
def store_slice(
    operands: "SoftmaxOperands",
    tile: "RowTile",
    start: "tl.tensor",
    registers: "SliceRegisters",
    row_max: "tl.tensor",
    row_sum: "tl.tensor",
) -> None:
    """Map and store a slice, given the statistics of whole rows. The slice at column 0 also stores the edge tile."""
    _map_window(operands, tile, start, registers, row_max, row_sum, False)
    if operands.align_rows:
        if start == 0:
            edge_registers, _edge_max, _edge_sum = reduce_slice(operands, tile, 0, 16, True)
            _map_window(operands, tile, 0, edge_registers, row_max, row_sum, True)

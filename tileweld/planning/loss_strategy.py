"""Selects how `linear_cross_entropy` computes its gradients: with the fewest GEMMs that fit two memory bounds.

The logits must fit `working_bytes`, and the peak must not exceed that of PyTorch's `linear` and `cross_entropy`.
Sizes may be symbolic under torch.compile, where each comparison becomes a guard.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, sym_max, sym_min

LAYER_INPUTS = ("input", "linear_weight", "linear_bias")
# A chunk of this size amortizes its launches and the read of the weight.
_SUFFICIENT_TOKENS, _SUFFICIENT_BYTES = 512, 150 * 2**20


class LossStrategy(NamedTuple):
    # Forward saves "logits", "grad_logits", the softmax's "statistics", or the unscaled gradient of a named input.
    saved_names: tuple[str, ...]
    # Backward computes the parameters' gradients by chunks of classes, which need no float32 accumulator.
    chunks_classes: bool = False


@dataclass(frozen=True)
class LossFootprint:
    """The sizes that determine one call's memory use."""

    token_count: int
    row_length: int  # the class count, padded for alignment
    compute_dtype: torch.dtype
    working_bytes: int
    weight_cast_bytes: int  # of the weight's copy under autocast
    trainable_inputs: Mapping[str, Tensor]  # the inputs that require gradients

    def select_strategy(self, is_reduced: bool) -> LossStrategy:
        is_single_chunk = self.token_count * self._row_bytes <= self.working_bytes
        if is_reduced and is_single_chunk:
            return LossStrategy(("grad_logits",))
        limit, chunk_bytes = self.get_pytorch_peak_bytes(True), sym_min(self._logits_bytes, self.working_bytes)
        input_bytes, all_bytes = self._get_gradient_bytes(["input"]), self._get_gradient_bytes(LAYER_INPUTS)
        temporary_bytes = chunk_bytes + self.weight_cast_bytes
        if is_reduced:
            if self._get_unscaled_bytes(LAYER_INPUTS) + sym_max(temporary_bytes, all_bytes) <= limit:
                return LossStrategy(tuple(self.trainable_inputs))
            peak_bytes = self._get_unscaled_bytes(["input"]) + all_bytes + sym_max(chunk_bytes - input_bytes, 0)
            saved_input = ("input",) if "input" in self.trainable_inputs and peak_bytes <= limit else ()
            return LossStrategy(("statistics", *saved_input), chunks_classes=True)
        fits_twice = 2 * self.token_count * self._row_bytes <= self.working_bytes
        if fits_twice and 2 * self._logits_bytes + sym_max(all_bytes, input_bytes + self.weight_cast_bytes) <= limit:
            return LossStrategy(("logits", "statistics"))
        accumulator_bytes = self._get_unscaled_bytes(LAYER_INPUTS[1:])
        if is_single_chunk or accumulator_bytes + sym_max(input_bytes + temporary_bytes, all_bytes) <= limit:
            return LossStrategy(())
        return LossStrategy(("statistics",), chunks_classes=True)

    def get_pytorch_peak_bytes(self, training: bool) -> Any:
        """PyTorch holds three logits-sized tensors in the loss's backward, and one in the layer's."""
        logits_bytes, cast_bytes = self._logits_bytes, self.weight_cast_bytes
        if not training:
            return 2 * logits_bytes + cast_bytes
        parameter_bytes = sym_max(self._get_gradient_bytes(LAYER_INPUTS[1:]), cast_bytes)
        return logits_bytes + sym_max(
            2 * logits_bytes + cast_bytes, self._get_gradient_bytes(["input"]) + parameter_bytes
        )

    def get_chunk_tokens(self, gradient_names: Collection[str]) -> int:
        """Only the weight's gradient, which every chunk adds to, benefits from large chunks."""
        max_tokens = max(self.working_bytes // self._row_bytes, 1)
        if "linear_weight" in gradient_names:
            return max_tokens
        return min(max_tokens, max(_SUFFICIENT_TOKENS, _SUFFICIENT_BYTES // self._row_bytes))

    def get_chunk_classes(self) -> int:
        """Return the class count whose logits, for all tokens, take the memory of a chunk of tokens."""
        return self.get_chunk_tokens(LAYER_INPUTS) * self.row_length // self.token_count

    def get_unscaled_dtype(self, name: str) -> torch.dtype:
        """The input's gradient is not accumulated over chunks, so it needs float32's range but not its precision."""
        return (
            torch.bfloat16 if name == "input" and self.trainable_inputs[name].dtype == torch.bfloat16 else torch.float32
        )

    @property
    def _logits_bytes(self) -> int:
        return self.token_count * self.row_length * self.compute_dtype.itemsize

    @property
    def _row_bytes(self) -> int:
        """A GEMM may copy a float32 operand into three bfloat16 terms."""
        return self.row_length * (10 if self.compute_dtype == torch.float32 else 2)

    def _get_gradient_bytes(self, names: Collection[str]) -> int:
        tensors = (tensor for name, tensor in self.trainable_inputs.items() if name in names)
        return sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)

    def _get_unscaled_bytes(self, names: Collection[str]) -> int:
        trainable_names = (name for name in names if name in self.trainable_inputs)
        return sum(
            math.prod(self.trainable_inputs[name].shape) * self.get_unscaled_dtype(name).itemsize
            for name in trainable_names
        )

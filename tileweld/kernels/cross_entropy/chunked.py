"""Plans a linear layer and its cross-entropy loss in chunks of tokens or of classes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tileweld.kernels import pointwise
from tileweld.kernels.common.views import get_aligned_width
from tileweld.kernels.cross_entropy.options import CrossEntropyOptions
from tileweld.kernels.cross_entropy.task import CrossEntropyTask, plan_cross_entropy
from tileweld.kernels.epilogue import make_linear_epilogue
from tileweld.kernels.gemm import plan_gemm
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import Plan
from tileweld.sizes import cdiv, round_up

_TILE_SIZE = 128


@dataclass
class ChunkedLinearLoss:
    """Logits are [tokens, get_aligned_width(classes)] buffers, of which the first `classes` columns are used."""

    plan: Plan
    input: Tensor  # [tokens, features]
    weight: Tensor  # [classes, features]
    bias: Tensor | None
    target: Tensor
    options: CrossEntropyOptions
    compute_dtype: torch.dtype
    first_class: int | None = None  # if `weight` and `bias` are a slice of a layer with `class_count` classes
    class_count: int | None = None

    def iterate_token_chunks(self, max_tokens: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield chunks of at most `max_tokens` tokens, each with its logits, which share one buffer."""
        token_count = self.input.shape[0]
        size = _get_chunk_size(token_count, max_tokens, min_alignment=1)
        logits = allocate_temporary((size, get_aligned_width(len(self.weight))), self.compute_dtype)
        for chunk in _iterate_chunks(token_count, size):
            yield chunk, self.add_logits(chunk, logits[: token_count - chunk.start])

    def iterate_class_chunks(self, max_classes: int) -> Iterator[tuple[slice, "ChunkedLinearLoss", Tensor]]:
        """Yield chunks of at most `max_classes` classes (or 8), each with its slice of the layer and its logits."""
        class_count = len(self.weight)
        size = _get_chunk_size(class_count, max(max_classes, 8), min_alignment=8)
        logits = allocate_temporary((self.input.shape[0], get_aligned_width(size)), self.compute_dtype)
        for chunk in _iterate_chunks(class_count, size):
            weight, bias = self.weight[chunk], None if self.bias is None else self.bias[chunk]
            layer = replace(self, weight=weight, bias=bias, first_class=chunk.start, class_count=class_count)
            yield chunk, layer, layer.add_logits(slice(None), logits[:, : round_up(len(weight), 8)])

    def add_logits(self, chunk: slice, out: Tensor) -> Tensor:
        plan_gemm(
            self.plan, self.input[chunk], self.weight.T, out, self.compute_dtype, make_linear_epilogue(bias=self.bias)
        )
        return out

    def add_loss(self, chunk: slice, logits: Tensor, grad_logits: Tensor | None, **fields: Any) -> None:
        """Add the loss kernel for a chunk of tokens. `fields` are further fields of `CrossEntropyTask`."""
        width = len(self.weight)
        fields |= {"first_class": self.first_class, "class_count": self.class_count}
        if grad_logits is not None:
            pads_grad = self._slice_padded(grad_logits).shape[1] > width
            fields |= {"grad_logits": grad_logits[:, :width], "pads_grad": pads_grad}
        plan_cross_entropy(self.plan, CrossEntropyTask(logits[:, :width], self.target[chunk], self.options, **fields))

    def add_gradients(
        self,
        chunk: slice,
        grad_logits: Tensor,
        grad_input: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
        *,
        scale: Tensor | None = None,
    ) -> None:
        """Add the gradients of a chunk of tokens, times `scale`. Parameter gradients accumulate over chunks."""
        plan, dtype, grad_logits = self.plan, self.compute_dtype, self._slice_padded(grad_logits)
        if grad_input is not None:
            plan_gemm(plan, grad_logits, self.weight, grad_input.view(self.input.shape)[chunk], dtype, scale=scale)
        is_bias_final = grad_bias is None or (not chunk.start and scale is None)
        sums = grad_bias if is_bias_final else allocate_temporary(grad_bias.shape, torch.float32)
        if grad_weight is None:
            pointwise.plan_column_sum_reduction(plan, grad_logits[:, : len(self.weight)], sums)
        else:
            epilogue = make_linear_epilogue(residual=grad_weight) if chunk.start else None
            plan_gemm(
                plan, grad_logits.T, self.input[chunk], grad_weight, dtype, epilogue, a_row_sums=sums, scale=scale
            )
        if not is_bias_final and scale is not None:
            pointwise.plan_scale(plan, sums, scale, grad_bias)
        elif not is_bias_final:
            pointwise.plan_pointwise(plan, sums, grad_bias, make_linear_epilogue(residual=grad_bias))

    def _slice_padded(self, logits: Tensor) -> Tensor:
        """Return the classes' columns, padded to a multiple of 8 so that GEMMs can use 16-byte loads."""
        width = len(self.weight)
        return logits[:, : round_up(width, 8) if width > 32 else width]


def _iterate_chunks(total: int, size: int) -> Iterator[slice]:
    """A symbolic plan is specialized on the number of chunks, but not on `total` or `size`."""
    return (slice(index * size, (index + 1) * size) for index in range(cdiv(total, size)))


def _get_chunk_size(total: int, max_size: int, min_alignment: int) -> int:
    """Return the size that splits `total` into the fewest chunks, evenly and in whole tiles where possible."""
    alignment = _TILE_SIZE if max_size >= _TILE_SIZE else min_alignment
    chunk_count = cdiv(total, max_size // alignment * alignment)
    return total if total <= max_size else round_up(cdiv(total, chunk_count), alignment)

"""A linear layer fused with cross-entropy, in chunks of logits. planning/loss_strategy.py selects what is saved."""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tileweld import kernels, reference
from tileweld.dispatch.dispatcher import make_dispatcher
from tileweld.dispatch.operator import Gradients, require_int
from tileweld.ops.cross_entropy import LossOperator
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.loss_strategy import LAYER_INPUTS, LossFootprint, LossStrategy
from tileweld.planning.plan import Plan

WORKING_BYTES = 600 * 2**20
_SCALAR_BYTES = 1024  # for the loss and its scale factors
_ALL = slice(0, None)


@dataclass(eq=False)
class LinearCrossEntropyOperator(LossOperator):
    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float | None
    working_bytes: int
    # The names in LAYER_INPUTS that require gradients, separated by spaces. The registered op's schema has this name.
    trained: str
    name = "linear_cross_entropy"
    layout_preserving_inputs = ("linear_weight",)
    uses_gemm = True

    def compute_reference(self) -> Tensor:
        logits = F.linear(self.input, self.linear_weight, self.linear_bias)
        loss_dtype = torch.promote_types(logits.dtype, torch.float32)
        return reference.compute_token_loss(
            functools.partial(self.compute_reference_loss, dtype=loss_dtype), logits, self.target
        )

    def check_arguments(self) -> str | None:
        return (
            self.check_layer_arguments("linear_weight", "linear_bias", self.input.shape[-1:])
            or self.check_dtype_and_device(LAYER_INPUTS, same_dtype=self.autocast is None)
            or self.check_loss_arguments(self.input.shape[:-1], self.linear_weight.shape[0], same_dtype=False)
        )

    @property
    def _footprint(self) -> LossFootprint:
        layer = {name: tensor for name in LAYER_INPUTS if (tensor := getattr(self, name)) is not None}
        trainable = {name: layer[name] for name in self.trained.split()}
        cast_bytes = 0 if self.linear_weight.dtype == self.compute_dtype else 2 * math.prod(self.linear_weight.shape)
        return LossFootprint(
            token_count=math.prod(self.target.shape),
            row_length=kernels.common.views.get_aligned_width(self.linear_weight.shape[0]),
            compute_dtype=self.compute_dtype,
            working_bytes=self.working_bytes,
            weight_cast_bytes=cast_bytes,
            trainable_inputs=trainable,
        )

    @property
    def _strategy(self) -> LossStrategy:
        return self._footprint.select_strategy(is_reduced=self.reduction != "none")

    def get_max_peak_bytes(self, training: bool) -> float:
        return self._footprint.get_pytorch_peak_bytes(training) + _SCALAR_BYTES

    def get_autocast_input_dtypes(self) -> dict[str, torch.dtype]:
        return self.get_gemm_input_dtypes("input")

    def allocate_outputs(self, training: bool) -> list[Tensor]:
        out = self.allocate_loss(torch.float32)
        if not training:
            return [out]
        footprint, saved = self._footprint, []
        for name in self._saved_names:
            if name == "grad_scale":
                saved.append(self.allocate_float32(1))
            elif name == "statistics":
                saved.append(self.allocate_float32(footprint.token_count, 2))
            elif name in ("logits", "grad_logits"):
                saved.append(
                    self.input.new_empty((footprint.token_count, footprint.row_length), dtype=self.compute_dtype)
                )
            else:
                saved.append(self.input.new_empty(getattr(self, name).shape, dtype=footprint.get_unscaled_dtype(name)))
        return [out, *saved]

    @property
    def _saved_names(self) -> tuple[str, ...]:
        """The intermediates that forward saves. An input's name stands for its unscaled gradient."""
        return (*(["grad_scale"] if self.reduction != "none" else []), *self._strategy.saved_names)

    def _make_chunked_loss(self, plan: Plan, training: bool) -> "kernels.cross_entropy.ChunkedLinearLoss":
        input = kernels.pointwise.plan_reshape(plan, self.input, (-1, self.input.shape[-1]))
        target = kernels.pointwise.plan_reshape(plan, self.target, (-1,))
        options = self.plan_options(plan, target if training and self.reduction == "mean" else None)
        return kernels.cross_entropy.ChunkedLinearLoss(
            plan, input, self.linear_weight, self.linear_bias, target, options, self.compute_dtype
        )

    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        out, *intermediates = outputs
        saved = dict(zip(self._saved_names, intermediates, strict=True)) if intermediates else {}
        layer, (losses, denominator_terms) = self._make_chunked_loss(plan, bool(saved)), self.allocate_row_losses(out)
        per_token = {"losses": losses, "denominator_terms": denominator_terms, "statistics": saved.get("statistics")}
        if (logits := saved.get("logits", saved.get("grad_logits"))) is not None:
            layer.add_loss(_ALL, layer.add_logits(_ALL, logits), saved.get("grad_logits"), **per_token)
        else:
            gradients = {name: saved[name] for name in LAYER_INPUTS if name in saved}
            for chunk, logits in layer.iterate_token_chunks(self._footprint.get_chunk_tokens(gradients)):
                views = {name: view[chunk] for name, view in per_token.items() if view is not None}
                layer.add_loss(chunk, logits, logits if gradients else None, **views)
                layer.add_gradients(chunk, logits, *map(gradients.get, LAYER_INPUTS))
        if self.reduction != "none":
            kernels.cross_entropy.plan_loss_reduction(
                plan,
                layer.options,
                losses,
                denominator_terms,
                out,
                saved.get("grad_scale"),
                uses_loss_scale=bool(saved),
            )

    def backward(
        self, plan: Plan, grads: list[Tensor], saved_intermediates: list[Tensor], gradients: Gradients
    ) -> None:
        saved = dict(zip(self._saved_names, saved_intermediates, strict=True))
        if self.reduction == "none":
            scale, grad_losses = None, kernels.pointwise.plan_reshape(plan, grads[0], (-1,))
        else:
            scale, grad_losses = allocate_temporary((1,), torch.float32), None
            kernels.pointwise.plan_scale(plan, grads[0].view(1), saved["grad_scale"], scale)
        if remaining := {name: gradient for name, gradient in gradients.items() if name not in saved}:
            self._add_gemm_gradients(self._make_chunked_loss(plan, True), saved, remaining, grad_losses, scale)
        # Scale the saved gradients last, after the logits' memory is freed.
        for name in (name for name in gradients if name in saved):
            kernels.pointwise.plan_scale(plan, saved[name], scale, gradients[name])  # type: ignore[arg-type]

    def _add_gemm_gradients(
        self,
        layer: "kernels.cross_entropy.ChunkedLinearLoss",
        saved: dict[str, Tensor],
        gradients: Gradients,
        grad_losses: Tensor | None,
        scale: Tensor | None,
    ) -> None:
        """Add the `gradients` that forward did not compute. A reduced loss has `scale`, and others `grad_losses`."""
        grad_logits = saved.get("grad_logits")
        if "logits" in saved:
            grad_logits = allocate_temporary(saved["logits"].shape, self.compute_dtype)
            layer.add_loss(
                _ALL, saved["logits"], grad_logits, saved_statistics=saved["statistics"], grad_losses=grad_losses
            )
        if grad_logits is not None:
            layer.add_gradients(_ALL, grad_logits, *map(gradients.get, LAYER_INPUTS), scale=scale)
            return
        if scale is not None and (untraced := gradients.keys() - self.trained.split()):
            raise RuntimeError(
                f"{min(untraced)} did not require a gradient when linear_cross_entropy was traced; trace it again"
            )
        footprint, token_chunk_grads = self._footprint, dict(gradients)
        class_chunk_grads = [
            token_chunk_grads.pop(name, None) if self._strategy.chunks_classes else None for name in LAYER_INPUTS[1:]
        ]
        if token_chunk_grads:
            max_tokens = footprint.get_chunk_tokens(token_chunk_grads)
            accumulated_names = token_chunk_grads.keys() - {"input"} if max_tokens < footprint.token_count else ()
            accumulators = {
                name: allocate_temporary(token_chunk_grads[name].shape, torch.float32)
                for name in LAYER_INPUTS
                if name in accumulated_names
            }
            for chunk, logits in layer.iterate_token_chunks(max_tokens):
                layer.add_loss(chunk, logits, logits, grad_losses=None if grad_losses is None else grad_losses[chunk])
                layer.add_gradients(
                    chunk, logits, *map((token_chunk_grads | accumulators).get, LAYER_INPUTS), scale=scale
                )
            for name, accumulator in accumulators.items():
                kernels.pointwise.plan_pointwise(layer.plan, accumulator, gradients[name])
        if any(gradient is not None for gradient in class_chunk_grads):
            for chunk, layer_slice, logits in layer.iterate_class_chunks(footprint.get_chunk_classes()):
                layer_slice.add_loss(
                    _ALL, logits, logits, saved_statistics=saved["statistics"], grad_losses=grad_losses
                )
                weight_grad, bias_grad = (
                    None if gradient is None else gradient[chunk] for gradient in class_chunk_grads
                )
                layer_slice.add_gradients(_ALL, logits, None, weight_grad, bias_grad, scale=scale)


_linear_cross_entropy = make_dispatcher(LinearCrossEntropyOperator)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    working_bytes: int = WORKING_BYTES,
) -> Tensor:
    """The float32 `cross_entropy` of `F.linear(input, linear_weight, linear_bias)`, with one label per token.

    The logits and their gradient use at most `working_bytes`, or the bytes of one token's logits if that is more.
    """
    if not isinstance(working_bytes, int) or working_bytes <= 0:
        raise ValueError(f"working_bytes must be a positive integer, but got {working_bytes!r}")
    layer = input, linear_weight, linear_bias
    requires_grad_names = " ".join(
        name for name, tensor in zip(LAYER_INPUTS, layer, strict=True) if getattr(tensor, "requires_grad", 0)
    )
    ignore_index = -100 if ignore_index is None else require_int("ignore_index", ignore_index)
    options = ignore_index, reduction, label_smoothing, softcap, working_bytes, requires_grad_names
    return _linear_cross_entropy((*layer, target, weight), options)[0]

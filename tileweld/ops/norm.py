"""LayerNorm and RMSNorm, alone or as the prologue of another operator."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tileweld import kernels, reference
from tileweld.dispatch.dispatcher import make_dispatcher
from tileweld.dispatch.operator import Gradients, Operator, autocasts_to_float32, format_sizes, require_int
from tileweld.planning.plan import Plan

_UPCAST_BY_AUTOCAST = {"layer": autocasts_to_float32("layer_norm"), "rms": autocasts_to_float32("rms_norm")}

# Up to this width a backward tile has 8 rows, enough for 16-byte loads of a transposed input. Forward tiles are twice
# as large. Wider rows are copied first, since no tile shape coalesces the accesses to both the input and the output.
_MAX_TRANSPOSED_WIDTH = 1024


class Norm(NamedTuple):
    """A norm over the last dimension, for an operator to apply first. Create one with `layer` or `rms`."""

    weight: Tensor | None
    bias: Tensor | None
    kind: str
    eps: float | None
    weight_offset: float

    @staticmethod
    def layer(weight: Tensor | None, bias: Tensor | None = None, eps: float = 1e-5) -> "Norm":
        return Norm(weight, bias, "layer", eps, 0.0)

    @staticmethod
    def rms(weight: Tensor | None, eps: float | None = 1e-6, *, weight_offset: float = 0.0) -> "Norm":
        """The scale is `weight + weight_offset`, added in float32: Gemma's offset is 1."""
        return Norm(weight, None, "rms", eps, weight_offset)

    def check_arguments(self) -> str | None:
        if not isinstance(self.eps, int | float) and not (self.eps is None and self.kind == "rms"):
            return f"eps is a {type(self.eps).__name__}, expected a float"
        if not isinstance(self.weight_offset, int | float):
            return f"weight_offset is a {type(self.weight_offset).__name__}, expected a float"
        return None

    def allocate_statistics(self, input: Tensor, row_count: int) -> list[Tensor]:
        """Return empty tensors for the statistics that backward needs: rstd and, for LayerNorm, the mean."""
        return [input.new_empty((row_count,), dtype=torch.float32) for _ in range(2 if self.kind == "layer" else 1)]

    def plan_row_norm(self, plan: Plan, statistics: Sequence[Tensor]) -> Any:
        """Return this norm as the kernels' `RowNorm`, with its parameters flattened."""
        weight, bias = (
            None if view is None else kernels.pointwise.plan_reshape(plan, view, (-1,))
            for view in (self.weight, self.bias)
        )
        rstd, mean = (*statistics, None, None)[:2]
        # PyTorch takes RMSNorm's default eps from the accumulator's dtype.
        eps = torch.finfo(torch.float32).eps if self.eps is None else float(self.eps)
        return kernels.norm.RowNorm(
            weight, bias, eps, mean, rstd, self.kind == "layer", float(self.weight_offset) or None
        )


def _describe_invalid_norm(norm: Any) -> str:
    return f"norm must come from tileweld.Norm.layer or tileweld.Norm.rms, but got {type(norm).__name__}"


def get_norm_arguments(norm: Norm | None) -> tuple[Any, ...]:
    """Return (weight, bias, kind, eps, weight_offset), for an operator's fields."""
    if isinstance(norm, Norm):
        return norm.weight, norm.bias, norm.kind, norm.eps, norm.weight_offset
    if norm is not None:
        raise TypeError(_describe_invalid_norm(norm))
    return None, None, None, None, 0.0


def get_norm_input_dtypes(input: Tensor) -> dict[str, torch.dtype]:
    """Under autocast PyTorch saves a float32 copy of a norm's 16-bit input. The kernels need no wider copy."""
    return {} if input.dtype == torch.float32 else {"input": input.dtype}


def view_as_rows(plan: Plan, view: Tensor, width: int, max_transposed_width: int = _MAX_TRANSPOSED_WIDTH) -> Tensor:
    """Return `view` as a matrix of `width` columns, copied if the norm kernels' loads of it would not coalesce."""
    rows = kernels.pointwise.plan_reshape(plan, view, (-1, width))
    is_coalesced = rows.stride(1) <= 1 or width == 1 or (rows.stride(0) == 1 and width <= max_transposed_width)
    return rows if is_coalesced else kernels.pointwise.plan_copy(plan, rows)


def view_optional(view: Tensor | None, *shape: int) -> Any:
    return None if view is None else view.view(*shape)


@dataclass(eq=False)
class NormOperator(Operator):
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    normalized_shape: tuple[int, ...]
    kind: str
    eps: float | None
    weight_offset: float
    name = "norm"

    @property
    def public_name(self) -> str:
        return f"{self.kind}_norm"

    @property
    def norm(self) -> Norm:
        return Norm(self.weight, self.bias, self.kind, self.eps, self.weight_offset)

    @property
    def _is_upcast(self) -> bool:
        return self.autocast is not None and _UPCAST_BY_AUTOCAST[self.kind]

    def compute_reference(self) -> Tensor:
        return reference.norm(self.input, self.normalized_shape, *self.norm)

    def check_arguments(self) -> str | None:
        shape = self.normalized_shape
        if not shape or tuple(self.input.shape[-len(shape) :]) != shape:
            input_shape = format_sizes(self.input.shape)
            return f"normalized_shape is {format_sizes(shape)}, expected a suffix of input's shape {input_shape}"
        return (
            self.check_dtype_and_device(self.tensor_names, same_dtype=not self._is_upcast)
            or self.check_shape("weight", shape)
            or self.check_shape("bias", shape)
            or self.norm.check_arguments()
        )

    def allocate_outputs(self, training: bool) -> list[Tensor]:
        casts_back = self.weight is not None and self.weight_offset != 0  # as Gemma's own norm does
        dtype = torch.float32 if self._is_upcast and not casts_back else self.input.dtype
        out = self.input.new_empty(self.input.shape, dtype=dtype)
        row_count = math.prod(self.input.shape[: -len(self.normalized_shape)])
        return [out, *(self.norm.allocate_statistics(self.input, row_count) if training else ())]

    def get_saved_input_names(self, grad_input_names: Collection[str]) -> Collection[str]:
        return "input", "weight"

    def get_autocast_input_dtypes(self) -> dict[str, torch.dtype]:
        return get_norm_input_dtypes(self.input)

    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        out, *statistics = outputs
        input = view_as_rows(plan, self.input, math.prod(self.normalized_shape), 2 * _MAX_TRANSPOSED_WIDTH)
        plan.add_task(
            kernels.norm.NormForwardTask(input, self.norm.plan_row_norm(plan, statistics), out.view(input.shape))
        )

    def backward(
        self, plan: Plan, grads: list[Tensor], saved_intermediates: list[Tensor], gradients: Gradients
    ) -> None:
        """`AddNormOperator` passes a second gradient, that of the sum, which is added to the input's."""
        width = math.prod(self.normalized_shape)
        plan.add_task(
            kernels.norm.NormBackwardTask(
                view_as_rows(plan, grads[0], width),
                view_as_rows(plan, self.input, width),
                self.norm._replace(bias=None).plan_row_norm(plan, saved_intermediates),
                view_optional(gradients.get("input"), -1, width),
                view_optional(gradients.get("weight"), width),
                view_optional(gradients.get("bias"), width),
                view_as_rows(plan, grads[1], width) if len(grads) > 1 and "input" in gradients else None,
            )
        )


@dataclass(eq=False)
class AddNormOperator(Operator):
    input: Tensor
    residual: Tensor
    weight: Tensor | None
    bias: Tensor | None
    kind: str
    eps: float | None
    weight_offset: float
    name = "add_norm"
    num_saved_outputs = 1
    gradient_aliases: ClassVar = {"residual": "input"}

    @property
    def num_outputs(self) -> int:
        return 2

    @property
    def passthrough_output_index(self) -> int:
        return 1

    @property
    def _dtype(self) -> torch.dtype:
        return torch.promote_types(self.input.dtype, self.residual.dtype)

    def _make_norm_operator(self, residual_sum: Tensor) -> NormOperator:
        options = reference.get_feature_shape(residual_sum), self.kind, self.eps, self.weight_offset
        return NormOperator(self.autocast, residual_sum, self.weight, self.bias, *options)

    def get_dependencies(self, output_index: int) -> Collection[str]:
        return ("input", "residual") if output_index else self.tensor_names

    def compute_reference(self) -> tuple[Tensor, Tensor]:
        residual_sum = self.input + self.residual
        return self._make_norm_operator(residual_sum).compute_reference(), residual_sum

    def check_arguments(self) -> str | None:
        return (
            self.check_dtype_and_device(("input", "residual"), same_dtype=False)
            or self.check_shape("residual", self.input.shape)
            or self._make_norm_operator(
                self.input if self.input.dtype == self._dtype else self.residual
            ).check_arguments()
        )

    def allocate_outputs(self, training: bool) -> list[Tensor]:
        residual_sum = self.allocate_gradient("input")
        out, *statistics = self._make_norm_operator(residual_sum).allocate_outputs(training)
        return [out, residual_sum, *statistics]

    def allocate_gradient(self, name: str) -> Tensor:
        return (
            self.input.new_empty(self.input.shape, dtype=self._dtype)
            if name == "input"
            else super().allocate_gradient(name)
        )

    def get_saved_input_names(self, grad_input_names: Collection[str]) -> Collection[str]:
        return ("weight",)

    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        (out, residual_sum, *statistics), width = outputs, self.input.shape[-1]
        input, residual = (view_as_rows(plan, view, width) for view in (self.input, self.residual))
        norm = self._make_norm_operator(residual_sum).norm.plan_row_norm(plan, statistics)
        plan.add_task(
            kernels.norm.NormForwardTask(input, norm, out.view(-1, width), residual, residual_sum.view(-1, width))
        )

    def backward(
        self, plan: Plan, grads: list[Tensor], saved_intermediates: list[Tensor], gradients: Gradients
    ) -> None:
        self._make_norm_operator(saved_intermediates[0]).backward(plan, grads, saved_intermediates[1:], gradients)

    def compute_reference_gradients(
        self, grads: list[Tensor], saved_intermediates: list[Tensor], grad_input_names: Sequence[str]
    ) -> Sequence[Tensor]:
        """Forward saves the sum and not its terms, so differentiate the norm at the sum."""
        gradients = self._make_norm_operator(saved_intermediates[0]).compute_reference_gradients(
            grads[:1], [], grad_input_names
        )
        return [
            grad + grads[1] if name == "input" else grad for name, grad in zip(grad_input_names, gradients, strict=True)
        ]


_norm = make_dispatcher(NormOperator)
_add_norm = make_dispatcher(AddNormOperator)


def _to_shape_tuple(normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    shape = tuple(normalized_shape) if isinstance(normalized_shape, (tuple, list)) else (normalized_shape,)
    for size in shape:
        require_int("normalized_shape", size)  # type: ignore[arg-type]
    return shape  # type: ignore[return-value]


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `F.layer_norm`."""
    return _norm((input, weight, bias), (_to_shape_tuple(normalized_shape), "layer", eps, 0.0))[0]


def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """As `F.rms_norm`."""
    return _norm((input, weight, None), (_to_shape_tuple(normalized_shape), "rms", eps, 0.0))[0]


def normalize(input: Tensor, norm: Norm) -> Tensor:
    """Apply `norm` to the last dimension of `input`."""
    return _norm((input, norm.weight, norm.bias), (tuple(input.shape[-1:]), *norm[2:]))[0]


def add_norm(input: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """Return `(norm(input + residual), input + residual)`."""
    weight, bias, kind, eps, weight_offset = get_norm_arguments(norm)
    if kind is None:
        raise TypeError(_describe_invalid_norm(norm))
    normed, residual_sum = _add_norm((input, residual, weight, bias), (kind, eps, weight_offset))
    return normed, residual_sum

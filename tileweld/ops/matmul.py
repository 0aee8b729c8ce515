"""`torch.matmul`, with its vector and broadcasting rules."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from tileweld import kernels
from tileweld.dispatch.dispatcher import make_dispatcher
from tileweld.dispatch.operator import Gradients, Operator, format_sizes
from tileweld.planning.plan import Plan


@dataclass(eq=False)
class MatmulOperator(Operator):
    input: Tensor
    other: Tensor
    name = "matmul"
    layout_preserving_inputs = ("input", "other")
    uses_gemm = True

    def compute_reference(self) -> Tensor:
        return torch.matmul(self.input, self.other)

    def check_arguments(self) -> str | None:
        a_shape, b_shape = self.input.shape, self.other.shape
        batch_sizes = zip(reversed(a_shape[:-2]), reversed(b_shape[:-2]), strict=False)
        if (
            not a_shape
            or not b_shape
            or a_shape[-1] != b_shape[-2 if len(b_shape) > 1 else 0]
            or any(a_size != b_size and a_size != 1 and b_size != 1 for a_size, b_size in batch_sizes)
        ):
            input_shape, other_shape = format_sizes(a_shape), format_sizes(b_shape)
            return f"input has shape {input_shape}, which cannot be multiplied by other of shape {other_shape}"
        if self.autocast is not None and len(b_shape) == 1 and self.input.dtype != self.autocast:
            return "other is a vector, for which PyTorch has separate autocast rules"
        return self.check_dtype_and_device(self.tensor_names, same_dtype=self.autocast is None)

    @property
    def _batch_shape(self) -> list[int]:
        a, b = self.input.shape[:-2], self.other.shape[:-2]
        a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b  # type: ignore[assignment]
        return [b_size if a_size == 1 else a_size for a_size, b_size in zip(a, b, strict=True)]

    def allocate_outputs(self, training: bool) -> list[Tensor]:
        m_shape, n_shape = self.input.shape[-2:-1], self.other.shape[-1:] if self.other.ndim > 1 else ()
        return [self.input.new_empty((*self._batch_shape, *m_shape, *n_shape), dtype=self.compute_dtype)]

    def get_saved_input_names(self, grad_input_names: Collection[str]) -> Collection[str]:
        return ["other" if name == "input" else "input" for name in grad_input_names]

    def get_autocast_input_dtypes(self) -> dict[str, torch.dtype]:
        """An unbatched `other` is treated as a weight, so no cast copy of it is saved."""
        return self.get_gemm_input_dtypes("input", *(["other"] if self.other.ndim > 2 else []))

    def _view_as_matrices(self, a: Tensor, b: Tensor, out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return views of equal rank, with vectors as matrices. `a` and `b` have the ranks of `input` and `other`."""
        if self.other.ndim == 1:
            b, out = b[:, None], out[..., None]
        if self.input.ndim == 1:
            a, out = a[None], out[..., None, :]
        return a[(None,) * (out.ndim - a.ndim)], b[(None,) * (out.ndim - b.ndim)], out

    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        kernels.gemm.plan_gemm(plan, *self._view_as_matrices(self.input, self.other, outputs[0]), self.compute_dtype)

    def backward(
        self, plan: Plan, grads: list[Tensor], saved_intermediates: list[Tensor], gradients: Gradients
    ) -> None:
        a, b, grad = self._view_as_matrices(self.input, self.other, grads[0])
        a_grad, b_grad, _ = self._view_as_matrices(
            gradients.get("input", self.input), gradients.get("other", self.other), grads[0]
        )
        if "input" in gradients:
            self._plan_gradient(plan, grad, b.mT, a_grad)
        if "other" in gradients:
            self._plan_gradient(plan, a.mT, grad, b_grad)

    def _plan_gradient(self, plan: Plan, a: Tensor, b: Tensor, out: Tensor) -> None:
        """Compute `out = a @ b`, summed over the batch dimensions along which `out` is broadcast."""
        rank = out.ndim
        reduced_dims = [dim for dim, size in enumerate(self._batch_shape) if size > 1 and out.shape[dim] == 1]
        batch_dims = [dim for dim in range(rank - 2) if dim not in reduced_dims]

        def merge_into_k(view: Tensor) -> Tensor:
            view = view.permute(*batch_dims, *reduced_dims, rank - 2, rank - 1)
            k = math.prod(view.shape[len(batch_dims) : -1])
            return kernels.pointwise.plan_reshape(plan, view, (*view.shape[: len(batch_dims)], k, view.shape[-1]))

        merges_batches = (
            bool(reduced_dims) and self.compute_dtype == torch.float32 and min(self.input.ndim, self.other.ndim) > 2
        )
        out = out.squeeze(reduced_dims) if reduced_dims else out
        kernels.gemm.plan_gemm(
            plan, merge_into_k(a.mT).mT, merge_into_k(b), out, self.compute_dtype, merges_batches=merges_batches
        )


_matmul = make_dispatcher(MatmulOperator)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """Return `torch.matmul(input, other)`."""
    return _matmul((input, other), ())[0]

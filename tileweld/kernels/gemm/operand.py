"""A GEMM operand, and its cast or aligned copy."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tileweld.kernels.common.views import allocate_aligned
from tileweld.kernels.epilogue import make_linear_epilogue
from tileweld.kernels.pointwise import PointwiseTask
from tileweld.planning.layouts import classify_layout
from tileweld.planning.plan import Plan
from tileweld.sizes import round_up

_VECTOR_BYTES = 16
_MIN_PADDING_MULTIPLE = 8  # elements; the largest divisor that kernels are specialized on


class Operand(NamedTuple):
    """A or B of a GEMM. Each field is part of the tuning key."""

    data: Tensor  # [batch..., rows, cols]
    dtype: torch.dtype  # of the MMA's input. `data` is cast to it by a copy, or by the norm prologue.

    @property
    def itemsize(self) -> int:
        """Bytes per element of the MMA's input, from which the K tile and the instruction shape follow."""
        return self.dtype.itemsize

    @property
    def layout(self) -> str:
        return classify_layout(self.data)

    @property
    def is_aligned(self) -> bool:
        return self.layout in ("row", "column")

    def map_data(self, function: Callable[[Tensor], Tensor]) -> "Operand":
        return self._replace(data=function(self.data))


def plan_cast(plan: Plan, matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `matrix` in `dtype`: itself, or a copy that all GEMMs of the plan share."""
    row_count, col_count = matrix.shape
    return matrix if matrix.dtype == dtype else _plan_copy(plan, matrix, dtype, False)[:row_count, :col_count]


def plan_operand_copy(plan: Plan, operand: Operand, may_transpose: bool = False) -> Operand:
    """Return a copy in `operand.dtype` whose contiguous dimension is aligned, and zero-padded to whole vectors."""
    return operand.map_data(lambda data: _plan_copy(plan, data, operand.dtype, may_transpose))


def _plan_copy(plan: Plan, view: Tensor, dtype: torch.dtype, may_transpose: bool) -> Tensor:
    if "column" in classify_layout(view):
        return _plan_copy(plan, view.mT, dtype, may_transpose).mT

    def make_copy() -> Tensor:
        *batch_shape, row_count, col_count = view.shape
        multiple = max(_VECTOR_BYTES // dtype.itemsize, _MIN_PADDING_MULTIPLE)
        # A tile of a very wide matrix consists of short, distant row segments. Transposed, it is contiguous.
        if may_transpose and not batch_shape and row_count >= 64 and col_count >= 32 * row_count:
            copy = allocate_aligned((col_count, round_up(row_count, multiple)), dtype).mT
        else:
            copy = allocate_aligned((*batch_shape, row_count, round_up(col_count, multiple)), dtype)
        plan.add_task(PointwiseTask(view, copy, make_linear_epilogue()))
        return copy

    return plan.get_shared_copy(view, dtype, make_copy)

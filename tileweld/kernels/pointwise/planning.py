"""Functions that add elementwise operations on views of any shape to a plan."""

import torch
from torch import Tensor

from tileweld.kernels.common.reductions import can_sum_in_one_launch, plan_column_sums
from tileweld.kernels.common.tiles import get_batch_sizes, make_matrix
from tileweld.kernels.common.views import get_memory_order, merge_dims, try_view
from tileweld.kernels.epilogue import Epilogue, Kind, bind_column_sums, make_scale_epilogue
from tileweld.kernels.pointwise.kernel import copy_integers_kernel
from tileweld.kernels.pointwise.task import PointwiseTask
from tileweld.planning.arguments import DynamicInt
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import Plan
from tileweld.sizes import cdiv

_INTEGER_BLOCK = 1024


def plan_pointwise(
    plan: Plan, input: Tensor, out: Tensor | None, epilogue: Epilogue | None = None, column_sums: Tensor | None = None
) -> None:
    """Plan out = epilogue(input) for views of one shape. `column_sums` binds the epilogue's argument of that name."""
    epilogue = bind_column_sums(epilogue, column_sums)
    epilogue.check_shapes(input.shape)
    if epilogue.accumulator_name:
        raise TypeError(f"argument {epilogue.accumulator_name!r} needs a tensor: only a GEMM has a second accumulator")
    keeps_last_dim = epilogue.count_tensors(Kind.ROW_VECTOR, Kind.COLUMN_VECTOR, Kind.ROW_SUM, Kind.COLUMN_SUM) > 0
    order = get_memory_order(input if out is None else out)
    if epilogue.count_tensors(Kind.ROW_SUM):
        order.sort()  # row sums are stored by flat row index
    elif keeps_last_dim:
        order.sort(key=lambda dim: dim == input.ndim - 1)
    views = [input, out, *epilogue.get_matrices(input.shape[-1] if input.ndim else 1)]
    views = [view if view is None else view.permute(order) for view in views]
    views = merge_dims(views, kept_ndim=int(keeps_last_dim), min_ndim=2)
    assert views[0] is not None
    n = views[0].shape[-1]
    # A length that is no multiple of 8 would prevent vectorization, so a long vector's tail gets its own launch.
    has_tail = views[0].numel() == n > 2**20 and n % 8 and not keeps_last_dim
    for cols in (slice(n - n % 8), slice(n - n % 8, n)) if has_tail else (slice(n),):
        input_slice, out_slice, *matrices = (view if view is None else view[..., cols] for view in views)
        assert input_slice is not None
        plan.add_task(PointwiseTask(input_slice, out_slice, epilogue.with_matrices(matrices)))


def plan_scale(plan: Plan, input: Tensor, scale: Tensor, out: Tensor) -> None:
    """Plan out = input * scale, where `scale` has one element."""
    plan_pointwise(plan, input, out, make_scale_epilogue(scale))


def plan_column_sum_reduction(plan: Plan, input: Tensor, out: Tensor | None) -> None:
    """Plan the sum of each column of `input`, unless `out` is None."""
    if out is not None and can_sum_in_one_launch(input):
        plan_column_sums(plan, [(input, out)])
    elif out is not None:
        plan_pointwise(plan, input, None, column_sums=out)


def plan_reshape(plan: Plan, input: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """Return `input.reshape(shape).to(dtype)`: a view if possible, and otherwise a contiguous copy."""
    view = try_view(input, shape) if dtype in (None, input.dtype) else None
    return plan_copy(plan, input, dtype).view(shape) if view is None else view


def plan_copy(plan: Plan, input: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a contiguous copy of `input`, converted to `dtype`."""
    copy = allocate_temporary(tuple(input.shape), dtype or input.dtype)
    if input.is_floating_point():
        plan_pointwise(plan, input, copy)
        return copy
    matrix, out = merge_dims([input, copy], kept_ndim=0, min_ndim=2)
    plan.add_launch(
        copy_integers_kernel,
        cdiv(input.numel(), _INTEGER_BLOCK),
        make_matrix(matrix),
        get_batch_sizes(matrix),
        out,
        DynamicInt(input.numel()),
        BLOCK=_INTEGER_BLOCK,
    )
    return copy

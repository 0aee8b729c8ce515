"""The description of a GEMM, independent of the kernel that computes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.epilogue import Epilogue, Kind
from tileweld.kernels.gemm.operand import Operand
from tileweld.kernels.norm import RowNorm
from tileweld.kernels.pointwise import plan_column_sum_reduction
from tileweld.planning.plan import Plan
from tileweld.planning.task import Task
from tileweld.sizes import get_width_bucket, next_power_of_two

type OperandMap = Callable[[Operand], Operand]

# An option of a problem, and the options that the kernels cannot combine with it
_INCOMPATIBLE_OPTIONS = {
    "batch dimensions": ("norm", "column sums", "extra_n_segments", "a_row_sums", "b_up"),
    "extra_n_segments": ("column sums", "epilogue arguments other than bias", "b_up"),
    "extra_k_segments": ("norm", "column sums", "extra_n_segments", "a_row_sums", "b_up"),
}


class GemmSizes(NamedTuple):
    batch_count: int
    m: int
    k: int
    n: int


class NSegment(NamedTuple):
    """A range of N with its own B, bias and output, such as the k projection of q, k and v.

    `b` is a tensor in a call of `plan_gemm`, and an Operand in a problem.
    """

    b: Any
    bias: Any
    out: Any


class KSegment(NamedTuple):
    """A range of K with its own A and B: one term of a sum of GEMMs. A kernel gets a Matrix for each Operand."""

    a: Any
    b: Any

    @property
    def k(self) -> int:
        return min(self.a.data.shape[-1], self.b.data.shape[-2])


@dataclass(frozen=True, eq=False)
class GemmProblem(Task):
    """out = epilogue(norm(a) @ b), on [batch..., rows, cols] views with equal batch sizes.

    `a` and `b` may be zero-padded past the sizes of `out`, and to different K. `validate_problem` checks the options.
    """

    a: Operand
    b: Operand
    out: Tensor
    epilogue: Epilogue
    norm: RowNorm | None = None
    tf32: bool = False
    extra_n_segments: tuple[NSegment, ...] = ()  # more GEMMs of the same `a`
    a_row_sums: Tensor | None = None
    b_up: Operand | None = None  # shaped like `b`; a @ b_up is the epilogue's SECOND_ACCUMULATOR
    extra_k_segments: tuple[KSegment, ...] = ()  # more GEMMs to add to a @ b
    merges_batches: bool = False  # K spans batches that PyTorch sums separately, so an uncompensated sum is too inexact

    @property
    def output_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return "out", "a_row_sums", "norm.mean", "norm.rstd", *self.epilogue.get_output_paths()

    @cached_property
    def n_segments(self) -> tuple[NSegment, ...]:
        return NSegment(self.b, self.epilogue.tensors.get("bias"), self.out), *self.extra_n_segments

    @cached_property
    def segment_epilogues(self) -> tuple[Epilogue, ...]:
        """The epilogue of each N segment. They differ only in the argument `bias`."""
        return self.epilogue, *(self.epilogue.bind(bias=segment.bias) for segment in self.extra_n_segments)

    @cached_property
    def k_segments(self) -> tuple[KSegment, ...]:
        return KSegment(self.a, self.b), *self.extra_k_segments

    @cached_property
    def a_operands(self) -> tuple[Operand, ...]:
        return tuple(segment.a for segment in self.k_segments)

    @cached_property
    def b_operands(self) -> tuple[Operand, ...]:
        b_up = () if self.b_up is None else (self.b_up,)
        return *(segment.b for segment in self.n_segments), *b_up, *(segment.b for segment in self.extra_k_segments)

    @cached_property
    def sizes(self) -> GemmSizes:
        """K and N include all segments."""
        *batch_shape, m, _ = self.out.shape
        k, n = sum(segment.k for segment in self.k_segments), sum(segment.out.shape[-1] for segment in self.n_segments)
        return GemmSizes(math.prod(batch_shape), m, k, n)

    @cached_property
    def buckets(self) -> GemmSizes:
        batch_count, m, k, n = self.sizes
        # A dimension that is contiguous in some operand is a layer's width. The others count tokens.
        is_a_row_major, is_b_row_major = "row" in self.a.layout, "row" in self.b.layout
        return GemmSizes(
            next_power_of_two(batch_count),
            next_power_of_two(m) if is_a_row_major else get_width_bucket(m),
            get_width_bucket(k) if is_a_row_major or not is_b_row_major else next_power_of_two(k),
            get_width_bucket(n),
        )

    @property
    def num_b_operands(self) -> int:
        """The number of B operands that one tile multiplies. They divide `block_n` equally."""
        return 1 if self.b_up is None else 2

    @cached_property
    def mma_sizes(self) -> GemmSizes:
        """`sizes`, where N counts accumulator columns instead of output columns."""
        return self.sizes._replace(n=self.sizes.n * self.num_b_operands)

    @cached_property
    def max_block_sizes(self) -> GemmSizes:
        """The block sizes that cover every problem of the bucket in one tile."""
        sizes = GemmSizes(*map(next_power_of_two, self.buckets))
        return sizes._replace(n=sizes.n * self.num_b_operands)

    def get_output_block_n(self, block_n: int) -> int:
        """Return the number of output columns that a tile of `block_n` accumulator columns computes."""
        return block_n // self.num_b_operands

    @property
    def supports_split_k(self) -> bool:
        """The split-K reduction has one input, so it cannot pass two accumulators to the epilogue."""
        return self.b_up is None

    @property
    def is_k_major(self) -> bool:
        """Whether both operands are contiguous along K, as in a linear layer's forward."""
        return "row" in self.a.layout and "column" in self.b.layout

    @property
    def is_full_float32(self) -> bool:
        return self.b.dtype == torch.float32 and not self.tf32

    def map_operands(self, map_a: OperandMap = lambda a: a, map_b: OperandMap = lambda b: b) -> Self:
        return replace(
            self,
            a=map_a(self.a),
            b=map_b(self.b),
            extra_n_segments=tuple(segment._replace(b=map_b(segment.b)) for segment in self.extra_n_segments),
            b_up=None if self.b_up is None else map_b(self.b_up),
            extra_k_segments=tuple(KSegment(map_a(a), map_b(b)) for a, b in self.extra_k_segments),
        )

    def plan_a_row_sums(self, plan: Plan) -> None:
        """Compute `a_row_sums` in separate launches, for a kernel that does not fuse them."""
        if self.a_row_sums is not None:
            plan_column_sum_reduction(plan, self.a.data[: len(self.a_row_sums)].T, self.a_row_sums)

    def get_buckets(self) -> GemmSizes:
        return self.buckets

    def get_flops(self) -> float:
        return 2 * math.prod(self.mma_sizes)

    def get_compute_dtype(self) -> torch.dtype:
        return self.b.dtype

    def get_flops_per_sm_us(self, device: DeviceProperties) -> float:
        slowdown = 16 if self.is_full_float32 else 2 if self.tf32 else 1
        return device.matmul_flops_per_sm_us / slowdown


def validate_problem(problem: GemmProblem) -> None:
    """Raise ValueError if `problem` combines dtypes or options that the kernels do not implement together."""
    for operand in (*problem.a_operands, *problem.b_operands):
        if operand.itemsize != problem.b.itemsize:  # `block_k` follows from b's
            raise ValueError(
                f"A GEMM's operands must have the same itemsize, not {operand.dtype} and {problem.b.dtype}"
            )
    is_set = {
        "batch dimensions": problem.out.ndim > 2,
        "epilogue arguments other than bias": bool(problem.epilogue.tensors.keys() - {"bias"}),
        "norm": problem.norm is not None,
        "column sums": problem.epilogue.count_tensors(Kind.COLUMN_SUM) > 0,
        "extra_n_segments": bool(problem.extra_n_segments),
        "a_row_sums": problem.a_row_sums is not None,
        "b_up": problem.b_up is not None,
        "extra_k_segments": bool(problem.extra_k_segments),
    }
    for option, incompatible_options in _INCOMPATIBLE_OPTIONS.items():
        for other in incompatible_options:
            if is_set[option] and is_set[other]:
                raise ValueError(f"A GEMM cannot combine {option} with {other}")
    if is_set["b_up"] != (problem.epilogue.accumulator_name is not None):
        raise ValueError("A GEMM needs b_up if and only if its epilogue binds an argument to SECOND_ACCUMULATOR")

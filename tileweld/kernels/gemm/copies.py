"""Decides which operands to copy before a GEMM: those in another dtype, and those that a kernel would load slowly.

Kernels read row-major and column-major operands directly, so a transpose alone never causes a copy.
"""

import math

from tileweld.kernels.common import tma
from tileweld.kernels.gemm.operand import Operand, plan_operand_copy
from tileweld.kernels.gemm.problem import GemmProblem, GemmSizes
from tileweld.planning.plan import Plan
from tileweld.sizes import next_power_of_two

# An unaligned operand is copied if the GEMM has this many FLOPs and uses each of its elements this many times.
_MIN_COPY_FLOPS = 2**29
_MIN_COPY_REUSE = 128
# The same for sector-misaligned operands on Hopper. One slows the GEMM by 20%, and two by up to 100%.
_MIN_SECTOR_COPY_FLOPS = 2**33
_MIN_SECTOR_COPY_REUSE = {1: 2000, 2: 700}  # by how many of A and B are misaligned


def is_large(problem: GemmProblem) -> bool:
    return 2 * math.prod(_get_rounded_sizes(problem)) >= _MIN_COPY_FLOPS


def prepare_operands[Problem: GemmProblem](plan: Plan, problem: Problem) -> Problem:
    """Return `problem` with its operands cast and aligned. Their batch dimensions may still broadcast."""
    batch_count, m, k, n = _get_rounded_sizes(problem)
    may_realign = is_large(problem) and not problem.is_full_float32  # bf16x6 makes aligned copies of its own

    def prepare(operand: Operand, other_size: int) -> Operand:
        reuse = other_size * batch_count // next_power_of_two(math.prod(operand.data.shape[:-2]))
        should_align = may_realign and reuse >= _MIN_COPY_REUSE and _fits_workspace(plan, operand)
        needs_copy = operand.data.dtype != operand.dtype or (should_align and not operand.is_aligned)
        return plan_operand_copy(plan, operand, may_transpose=should_align) if needs_copy else operand

    if problem.norm is None:
        problem = problem.map_operands(map_a=lambda a: prepare(a, n))
    problem = problem.map_operands(map_b=lambda b: prepare(b, m))
    uses_tma = plan.device.is_hopper and problem.b.itemsize <= 2 and problem.norm is None
    if uses_tma and problem.out.ndim == 2 and 2 * m * k * n >= _MIN_SECTOR_COPY_FLOPS:
        return _align_to_sectors(plan, problem)
    return problem


def _get_rounded_sizes(problem: GemmProblem) -> GemmSizes:
    """Return the sizes of a @ b alone as powers of two, so that similar sizes get the same copies."""
    *batch_shape, m, n = problem.out.shape
    return GemmSizes(*map(next_power_of_two, (math.prod(batch_shape), m, problem.a.data.shape[-1], n)))


def _align_to_sectors[Problem: GemmProblem](plan: Plan, problem: Problem) -> Problem:
    """Copy sector-misaligned operands that are reused enough, starting with the most reused."""

    def align(operand: Operand) -> Operand:
        needs_copy = tma.is_sector_misaligned(operand.data) and _fits_workspace(plan, operand)
        return plan_operand_copy(plan, operand) if needs_copy else operand

    sides = (problem.mma_sizes.n, "map_a", problem.a_operands), (problem.sizes.m, "map_b", problem.b_operands)
    misaligned = sorted(
        (reuse, keyword)
        for reuse, keyword, operands in sides
        if any(tma.is_sector_misaligned(operand.data) for operand in operands)
    )
    while misaligned and misaligned[-1][0] >= _MIN_SECTOR_COPY_REUSE[len(misaligned)]:
        _, keyword = misaligned.pop()
        problem = problem.map_operands(**{keyword: align})
    return problem


def _fits_workspace(plan: Plan, operand: Operand) -> bool:
    return operand.data.nbytes <= plan.device.max_workspace_bytes

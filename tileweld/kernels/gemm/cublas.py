"""`torch.matmul` as a candidate for float32, where cuBLAS is about twice as fast as Triton's `ieee` precision."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tileweld.autotune.cost_model import HOST_US, LAUNCH_US, smooth_max
from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.epilogue.ops import LINEAR
from tileweld.kernels.gemm.operand import Operand
from tileweld.kernels.gemm.problem import GemmProblem, KSegment
from tileweld.kernels.pointwise import PointwiseTask
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import Plan


def cublas(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`explain` shows this function's name as the kernel's."""
    torch.matmul(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)


class CublasConfig(NamedTuple):
    library: str

    @property
    def stored_name(self) -> str:
        return "torch"

    def estimate_time(self, problem: GemmProblem, device: DeviceProperties) -> float:
        if device.interpreted:
            return 1e9  # the interpreter exists to run Tileweld's kernels
        compute_us = 1.4 * problem.get_flops() / (device.sm_count * problem.get_flops_per_sm_us(device))
        memory_us = 1.9 * problem.get_min_bytes() / device.bytes_per_us
        epilogue_us = HOST_US + LAUNCH_US + 2 * problem.out.nbytes / device.bytes_per_us
        host_us = len(problem.b_operands) * 4 * HOST_US
        return host_us + smooth_max(compute_us, memory_us) + (epilogue_us if _needs_epilogue_launch(problem) else 0)

    def get_workspace_bytes(self, problem: GemmProblem, device: DeviceProperties) -> int:
        return 4 * problem.out.numel() if _needs_epilogue_launch(problem) else 0

    def add_launches(self, plan: Plan, problem: GemmProblem) -> None:
        m = problem.sizes.m

        def add_matmuls(b: Operand, bias: Tensor | None, out: Tensor) -> None:
            for segment in (KSegment(problem.a, b), *problem.extra_k_segments):
                k, n = segment.k, out.shape[-1]
                plan.add_torch_call(cublas, segment.a.data[..., :m, :k], segment.b.data[..., :k, :n], bias, out)
                bias = out

        def plan_accumulator(b: Operand, out: Tensor) -> Tensor:
            acc = allocate_temporary((*out.shape[:-1], min(b.data.shape[-1], out.shape[-1])), torch.float32)
            add_matmuls(b, None, acc)
            return acc

        problem.plan_a_row_sums(plan)
        for (b, bias, out), epilogue in zip(problem.n_segments, problem.segment_epilogues, strict=True):
            if problem.b_up is not None and epilogue.accumulator_name is not None:
                epilogue = epilogue.bind(**{epilogue.accumulator_name: plan_accumulator(problem.b_up, out)})
            can_write_out = out.is_contiguous() and out.dtype == b.dtype and b.data.shape[-1] >= out.shape[-1]
            can_add_bias = bias is None or (out.ndim == 2 and bias.dtype == b.dtype)
            if can_write_out and can_add_bias and not _needs_epilogue_launch(problem):
                add_matmuls(b, bias, out)
            else:
                plan.add_task(PointwiseTask(plan_accumulator(b, out), out, epilogue))


def _needs_epilogue_launch(problem: GemmProblem) -> bool:
    """Whether the epilogue does more than add a bias."""
    epilogue = problem.epilogue
    return epilogue.op is not LINEAR or epilogue.activation is not None or bool(epilogue.bindings.keys() - {"bias"})


def get_candidates(problem: GemmProblem, device: DeviceProperties) -> Iterator[CublasConfig]:
    is_supported = problem.b.dtype == torch.float32 and problem.norm is None and not problem.merges_batches
    # cuBLAS cannot initialize during graph capture.
    is_available = device.interpreted or (device.index is not None and not device.is_capturing)
    if is_supported and is_available and not torch.are_deterministic_algorithms_enabled():
        yield CublasConfig("cuBLAS")

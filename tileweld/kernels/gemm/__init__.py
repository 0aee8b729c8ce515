"""GEMM with fused prologues and epilogues. `plan_gemm` adds one to a plan, and the autotuner selects its kernel."""

from tileweld.kernels.gemm.operand import Operand, plan_cast
from tileweld.kernels.gemm.problem import NSegment
from tileweld.kernels.gemm.task import GEMM_KERNELS, GemmTask, plan_gemm, uses_tf32

__all__ = ["GEMM_KERNELS", "GemmTask", "NSegment", "Operand", "plan_cast", "plan_gemm", "uses_tf32"]

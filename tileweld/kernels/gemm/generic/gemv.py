"""Full float32 GEMMs of up to eight rows, where each thread of the generic kernel accumulates its own slice of K.

Operands then go from global memory to the thread that multiplies them. `tl.dot` would stage them in shared memory.
"""

import math
from collections.abc import Iterator

import triton
import triton.language as tl

from tileweld.autotune.cost_model import LAUNCH_US
from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.gemm.generic.config import GenericGemmConfig
from tileweld.kernels.gemm.generic.mainloop import GenericMainloop, run_mainloop
from tileweld.kernels.gemm.problem import GemmProblem
from tileweld.sizes import cdiv

_K_PER_THREAD = 4  # one vector load
_TILES = ((4, 1, 6), (8, 1, 3), (4, 2, 1), (8, 2, 3), (4, 8, 1))  # (block_n, num_warps, num_stages)


@triton.jit
def mma_per_thread(a_tile: "tl.tensor", b_tile: "tl.tensor", acc: "tl.tensor") -> "tl.tensor":
    """The first dimension of each argument is the slice of K."""
    a_tile = a_tile.reshape(a_tile.shape[0], a_tile.shape[1], a_tile.shape[2], 1)
    return acc + tl.sum(a_tile * b_tile.reshape(b_tile.shape[0], 1, b_tile.shape[1], b_tile.shape[2]), 2)


KERNELS = (mma_per_thread,)


class GemvConfig(GenericGemmConfig):
    stored_name = "gemv"

    def select_mainloop(self, problem: GemmProblem) -> GenericMainloop:
        return GenericMainloop(run_mainloop, mma_per_thread)

    def estimate_time(self, problem: GemmProblem, device: DeviceProperties) -> float:
        batch_count, _, k, n = problem.mma_sizes
        k_tiles, has_norm = cdiv(k, self.block_k), problem.norm is not None
        warps_per_sm = batch_count * cdiv(n, self.block_n) * self.num_warps / device.sm_count
        reduction_us = self.block_n * (5 + math.log2(self.num_warps)) / 1330
        row_us = k_tiles * (self.block_n + 2 + 10 * has_norm) / 650 + reduction_us
        latency_us = 0.39 * k_tiles / self.num_stages**0.5 + 1.6 * has_norm
        memory_us = problem.get_min_bytes() / device.bytes_per_us
        return LAUNCH_US + math.hypot(warps_per_sm * self.block_m * row_us, latency_us, memory_us)


def get_candidates(problem: GemmProblem, device: DeviceProperties) -> Iterator[GemvConfig]:
    _, m, k, _ = problem.max_block_sizes
    if problem.is_full_float32 and m <= 8 and problem.is_k_major:
        for block_n, num_warps, num_stages in _TILES:
            thread_count = num_warps * device.warp_size
            if (block_k := thread_count * _K_PER_THREAD) <= k:
                yield GemvConfig(m, block_n, block_k, num_warps, num_stages, thread_count, 0)

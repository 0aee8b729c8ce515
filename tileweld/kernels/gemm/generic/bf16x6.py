"""bf16x6 on the generic kernel, which splits each float32 tile into its components after loading it.

That repeats the split in every program but needs no copy, so it suits GEMMs that are small or read an operand once.
"""

import math
from collections.abc import Iterator

import triton
import triton.language as tl

from tileweld.autotune.cost_model import LAUNCH_US, smooth_max
from tileweld.hardware.occupancy import compute_occupancy
from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.common.tiles import Matrix
from tileweld.kernels.gemm import bf16x6
from tileweld.kernels.gemm.generic.config import MIN_BLOCK_SIZE, SPLIT_K_WAVES, GenericGemmConfig
from tileweld.kernels.gemm.generic.mainloop import GenericGemmConstants, GenericMainloop, accumulate, run_mainloop
from tileweld.kernels.gemm.problem import GemmProblem
from tileweld.kernels.gemm.scheduler import TileIndices, TileScheduler
from tileweld.kernels.gemm.summation import is_finite
from tileweld.sizes import cdiv

# (block_m, block_n, block_k, num_warps, num_stages). Only small tiles have registers for a compensated sum.
_SMALL_TILES = ((64, 32, 32, 4, 4), (32, 64, 32, 4, 4), (64, 16, 64, 4, 4), (16, 128, 32, 4, 4))
_LARGE_TILES = ((64, 64, 32, 4, 3), (64, 128, 32, 4, 3), (128, 128, 32, 8, 3))
_MAX_UNCOMPENSATED_K = 2048


@triton.jit
def _multiply_components(a: "tuple", b: "tuple") -> "tl.tensor":
    """Tensor cores round toward zero, so the smallest products come first, and each K tile is summed separately."""
    low = tl.dot(a[1], b[1], tl.dot(a[2], b[0], tl.dot(a[0], b[2])))
    return bf16x6.remove_scale(tl.dot(a[0], b[0], tl.dot(a[1], b[0], tl.dot(a[0], b[1], low))))


@triton.jit
def mma_bf16x6(a_tile: "tl.tensor", b_tile: "tl.tensor", acc: "tl.tensor") -> "tl.tensor":
    return _multiply_components(bf16x6.split_float32(a_tile), bf16x6.split_float32(b_tile)) + acc


@triton.jit
def mma_bf16x6_swap_ab(a_tile: "tl.tensor", b_tile: "tl.tensor", acc: "tl.tensor") -> "tl.tensor":
    b_components = [component.T for component in bf16x6.split_float32(b_tile)]
    a_components = [component.T for component in bf16x6.split_float32(a_tile)]
    return _multiply_components(b_components, a_components).T + acc


@triton.jit
def _replace_finite_by_sign(tile: "tl.tensor") -> "tl.tensor":
    """The product of two such signs underflows to zero, and that of a sign and an infinity is infinite."""
    return tl.where(is_finite(tile), bf16x6.get_signs(tile) * 2.0**-100, tile).to(tl.bfloat16)


@triton.jit
def _mma_nonfinite(a_tile: "tl.tensor", b_tile: "tl.tensor", acc: "tl.tensor") -> "tl.tensor":
    """Return `acc` plus only those products that have a NaN or infinite factor."""
    # `remove_scale` keeps Triton from passing `acc` through the tensor cores, which round toward zero.
    return acc + bf16x6.remove_scale(tl.dot(_replace_finite_by_sign(a_tile), _replace_finite_by_sign(b_tile)))


@triton.jit
def _resolve_nonfinite(
    acc: "tl.tensor",
    a: "Matrix",
    b: "Matrix",
    k_segments: "tuple",
    indices: "TileIndices",
    scheduler: "TileScheduler",
    split_index: "tl.tensor",
    constants: "GenericGemmConstants",
) -> "tl.tensor":
    """Return `acc` with float32's result for each element that the bfloat16 components left non-finite."""
    if bf16x6.has_nonfinite(acc):
        UNRESOLVED: tl.constexpr = 2.0**127  # larger than any finite sum after `remove_scale`
        acc = tl.where(is_finite(acc), acc, UNRESOLVED)
        # The compiler cannot fold this zero, so the first pass does not keep its addresses in registers for this one.
        zero = tl.where(scheduler.params.k_tiles < 0, 1, 0)
        batch, rows, cols = indices
        indices = TileIndices(batch, rows + zero * constants.block_m, cols + zero * constants.block_n)
        acc = accumulate(
            (acc,),
            a,
            (b,),
            k_segments,
            None,
            (),
            indices,
            scheduler,
            split_index,
            # A rare pass must not raise the register count.
            GenericMainloop(
                None, _mma_nonfinite, is_compensated=False, loads_bias_late=False, minimizes_registers=True
            ),
            constants,
        )[0]
        if tl.max(tl.max((acc == UNRESOLVED).to(tl.int32), 1), 0) != 0:  # finite inputs overflowed
            a_operands = [segment.a for segment in k_segments] if len(k_segments) > 0 else (a,)
            b_operands = [segment.b for segment in k_segments] if len(k_segments) > 0 else (b,)
            acc = bf16x6.recompute_tile(
                acc, a_operands, b_operands, 0, indices, scheduler, split_index, constants.block_k
            )
    return acc


@triton.jit
def run_bf16x6_mainloop(
    a: "Matrix",
    b_operands: "tuple",
    k_segments: "tuple",
    norm: None,
    statistics: "tuple",
    indices: "TileIndices",
    scheduler: "TileScheduler",
    split_index: "tl.tensor",
    mainloop: "GenericMainloop",
    constants: "GenericGemmConstants",
) -> "tuple":
    accs = run_mainloop(a, b_operands, k_segments, None, (), indices, scheduler, split_index, mainloop, constants)
    resolved = ()
    for index in tl.static_range(len(accs)):
        b = b_operands[index]
        resolved += (_resolve_nonfinite(accs[index], a, b, k_segments, indices, scheduler, split_index, constants),)
    return resolved


KERNELS = run_bf16x6_mainloop, mma_bf16x6, mma_bf16x6_swap_ab


class GenericBf16x6Config(GenericGemmConfig):
    stored_name = "generic_bf16x6"

    def select_mainloop(self, problem: GemmProblem) -> GenericMainloop:
        # A warpgroup MMA keeps its first operand in registers, and needs 64 rows of it. After the swap, Triton would
        # load a row-major B slowly.
        swap_ab = self.block_m < self.block_n and "column" in problem.b.layout
        mma, is_small = mma_bf16x6_swap_ab if swap_ab else mma_bf16x6, self[:5] in _SMALL_TILES
        return GenericMainloop(run_bf16x6_mainloop, mma, is_compensated=is_small, loads_bias_late=not is_small)

    def estimate_time(self, problem: GemmProblem, device: DeviceProperties) -> float:
        partition = self.partition(problem, device)
        tile_size, stage_size = self.block_m * self.block_n, (self.block_m + self.block_n) * self.block_k
        registers = int(48 + 2.7 * tile_size / (self.num_warps * device.warp_size))
        smem_bytes = 4 * stage_size * (self.num_stages - 1) + 6 * min(self.block_m, self.block_n) * self.block_k
        blocks_per_sm = compute_occupancy(device, registers, self.num_warps, smem_bytes).blocks_per_sm
        if not blocks_per_sm or partition.is_redundant:
            return math.inf
        if device.interpreted:
            return 1e9  # the interpreter computes one float32 MMA faster than six in bfloat16
        load_us = stage_size / (6900 if problem.a.is_aligned and problem.b.is_aligned else 2100)
        k_tile_us = 4.3 * tile_size * self.block_k / device.matmul_flops_per_sm_us + load_us
        epilogue_us = tile_size / 7000
        kernel_us = smooth_max(
            problem.get_min_bytes() / device.bytes_per_us,
            cdiv(partition.item_count, device.sm_count) * (partition.k_tiles * k_tile_us + epilogue_us),
            cdiv(partition.item_count, device.sm_count * blocks_per_sm)
            * (partition.k_tiles * (0.41 + 0.92 * k_tile_us) + epilogue_us),
        )
        return LAUNCH_US + kernel_us + self.estimate_reduction_time(problem, device, partition)


def get_candidates(problem: GemmProblem, device: DeviceProperties) -> Iterator[GenericBf16x6Config]:
    batch_count, m, k, n = problem.max_block_sizes
    is_supported = problem.is_full_float32 and problem.norm is None and not problem.merges_batches
    is_too_small = min(m, problem.buckets.n) <= 4 or k < 32
    if not is_supported or not (device.is_hopper or device.interpreted) or is_too_small:
        return
    for shape in (*_SMALL_TILES, *_LARGE_TILES):
        block_m, block_n, block_k = shape[:3]
        fits_problem = block_m <= max(m, MIN_BLOCK_SIZE) and block_n <= max(n, MIN_BLOCK_SIZE) and block_k <= k
        if fits_problem and problem.get_output_block_n(block_n) >= MIN_BLOCK_SIZE:
            # cuBLAS uses split-K for few tiles and a large K, so one uncompensated sum would be less accurate.
            has_few_tiles = batch_count * m * n < 2 * device.sm_count * block_m * block_n
            needs_split_k = shape in _LARGE_TILES and k > _MAX_UNCOMPENSATED_K and has_few_tiles
            for config in (GenericBf16x6Config(*shape, 1, waves) for waves in SPLIT_K_WAVES):
                if not needs_split_k or config.partition(problem, device).num_splits > 1:
                    yield config

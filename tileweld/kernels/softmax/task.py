"""Search space, cost model and launches of the softmax kernels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tileweld.autotune.cost_model import HOST_US, LAUNCH_US, estimate_streaming_time
from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.common.tiles import get_batch_sizes, make_matrices_for_shared_mask
from tileweld.kernels.common.views import merge_dims
from tileweld.kernels.norm.rows import get_row_tiles
from tileweld.kernels.pointwise import plan_copy
from tileweld.kernels.softmax.addressing import SoftmaxOperands
from tileweld.kernels.softmax.kernel import (
    clear_partials_kernel,
    softmax_multi_cta_kernel,
    softmax_single_pass_kernel,
    softmax_two_pass_kernel,
)
from tileweld.planning.arguments import ConstexprInt, DynamicInt
from tileweld.planning.layouts import allocate_temporary, classify_layout, get_distinct_bytes
from tileweld.planning.plan import Plan
from tileweld.planning.task import Task
from tileweld.sizes import cdiv, next_power_of_two

_MAX_CTAS_PER_ROW = 64  # they must be resident together, with a margin
_MAX_POLL_COUNT = 256  # a poll takes about a microsecond
_MIN_COPY_ELEMENTS = 2**20  # below this, the launch of a transposing copy costs more than it saves
# (block_n, num_warps)
_MULTI_CTA_TILES = ((2048, 2), (2048, 4), (4096, 2), (4096, 4), (4096, 8), (8192, 4), (8192, 8))
_TWO_PASS_TILES = ((2048, 4), (8192, 8))


class SoftmaxConfig(NamedTuple):
    method: Literal["single_pass", "multi_cta", "two_pass"]
    block_m: int
    block_n: int
    num_warps: int
    align_rows: bool = False  # see addressing.py
    threads_per_row: int = 0  # 0 leaves the layout to Triton

    @property
    def max_splits(self) -> int:
        """The limit on two-pass programs per tile of rows. Each reads the partials of all the others."""
        return 256 if self.block_m <= 4 else 64


@dataclass(frozen=True, eq=False)
class SoftmaxTask(Task):
    """Softmax along the last dimension of [batch..., m, n], or its backward if there is a `grad_output`.

    The tensors and options are those of `SoftmaxOperands`.
    """

    stored_name = "Softmax"
    input: Tensor
    out: Tensor | None
    grad_output: Tensor | None = None
    mask: Tensor | None = None
    unscaled_grad: Tensor | None = None
    scale: float | None = None
    log: bool = False
    causal: bool = False
    has_unaligned_rows: bool = False  # contiguous, and the element count is a multiple of 8 but n is not
    has_scalar_rows: bool = False  # short rows that allow no 8-byte accesses without `align_rows`
    output_names = ("out", "unscaled_grad")

    def get_kernels(self) -> tuple[Any, ...]:
        return softmax_single_pass_kernel, softmax_multi_cta_kernel, softmax_two_pass_kernel

    def get_buckets(self) -> tuple[int, ...]:
        *batch, m, n = self.input.shape
        return tuple(map(next_power_of_two, (math.prod(batch), m, n + 7 * self.has_unaligned_rows)))

    def get_unread_bytes(self) -> float:
        m, n = self.input.shape[-2:]
        unmasked_rows = min(m, n)
        masked_fraction = 1 - unmasked_rows * (2 * n - unmasked_rows + 1) / (2 * m * n) if self.causal else 0
        views = (view for view in (self.input, self.grad_output) if view is not None)
        return masked_fraction * sum(map(get_distinct_bytes, views))

    def get_candidates(self, device: DeviceProperties) -> Iterator[SoftmaxConfig]:
        _, m, n = self.get_buckets()
        max_per_thread = 64 if self.grad_output is None else 32
        align_rows = self.has_unaligned_rows
        # With few rows some tiles coincide, so dict.fromkeys removes duplicates.
        if "column" in classify_layout(self.input):
            yield from dict.fromkeys(_get_column_major_candidates(m, n, max_per_thread))
            return
        if self.has_scalar_rows:
            yield from dict.fromkeys(_get_scalar_row_candidates(m, n, align_rows))
        elif n <= 512 * max_per_thread:
            for block_m, num_warps in get_row_tiles(m, n, max_per_thread):
                yield SoftmaxConfig("single_pass", block_m, n, num_warps, align_rows)
        for block_n, num_warps in _MULTI_CTA_TILES:
            if n > 4096 and 1 < n // block_n <= _MAX_CTAS_PER_ROW and block_n <= 32 * num_warps * max_per_thread:
                yield SoftmaxConfig("multi_cta", 1, block_n, num_warps, align_rows)
        if n > 16384:
            for block_n, num_warps in _TWO_PASS_TILES:
                yield SoftmaxConfig("two_pass", 1, block_n, num_warps, align_rows)

    def _get_partition(self, device: DeviceProperties, config: SoftmaxConfig) -> tuple[int, int, int]:
        """Return (tiles of rows in the batch, programs per tile of rows, column tiles per program)."""
        *batch, m, n = self.input.shape
        num_row_tiles = math.prod(batch) * cdiv(m, config.block_m)
        num_n_tiles = cdiv(n + 7 * config.align_rows, config.block_n)
        if config.method != "two_pass":
            return num_row_tiles, num_n_tiles, 1
        tiles_per_split = cdiv(num_n_tiles, min(cdiv(8 * device.sm_count, num_row_tiles), config.max_splits))
        return num_row_tiles, cdiv(num_n_tiles, tiles_per_split), tiles_per_split

    def estimate_time(self, device: DeviceProperties, config: SoftmaxConfig) -> float:
        num_row_tiles, num_splits, tiles_per_split = self._get_partition(device, config)
        num_passes = 2 if config.method == "two_pass" else 1
        if config.method == "multi_cta" and num_splits > device.sm_count and not device.interpreted:
            return math.inf
        tile_size, is_scalar = config.block_m * config.block_n, config.threads_per_row > 0
        extra_instructions = 9.4 * (self.causal + config.align_rows)
        if is_scalar:
            extra_instructions += 4 + 50 / config.threads_per_row
        if "column" in classify_layout(self.input):  # every reduction crosses all warps
            extra_instructions += 960 * config.num_warps**2 / tile_size
        return (HOST_US + LAUNCH_US) * (config.method != "single_pass") + estimate_streaming_time(
            device,
            traffic_bytes=self.get_min_bytes() * (1.5 if num_passes == 2 else 1),
            program_count=num_row_tiles * num_splits,
            num_warps=config.num_warps,
            tile_size=tile_size,
            tiles_per_program=tiles_per_split * num_passes,
            instructions_per_element=13 + extra_instructions,
            registers_per_element=(0.88 if self.grad_output is None else 2) + 0.65 * is_scalar,
            round_trips=4 + config.num_warps / 8 if config.method == "multi_cta" else 0.65,
        )

    def _get_maxnreg(self, config: SoftmaxConfig) -> int | None:
        """Without a limit, ptxas uses over 100 registers for 64 values per thread, and occupancy drops by a third."""
        is_vectorized_16_bit = all(
            view.itemsize == 2 and (config.align_rows or classify_layout(view) == "row")
            for view in self.get_views().values()
        )
        per_thread = config.block_m * config.block_n / (32 * config.num_warps)
        return (
            80 if is_vectorized_16_bit and config.block_n >= 8192 and per_thread == 64 and self.mask is None else None
        )

    def add_launches(self, plan: Plan, config: SoftmaxConfig) -> None:
        num_row_tiles, num_splits, tiles_per_split = self._get_partition(plan.device, config)
        matrices = make_matrices_for_shared_mask(self.input, self.grad_output, self.mask, self.out, self.unscaled_grad)
        operands = SoftmaxOperands(
            *matrices,
            scale=self.scale,
            log=self.log,
            causal=self.causal,
            align_rows=config.align_rows,
            threads_per_row=ConstexprInt(config.threads_per_row) or None,
            is_column_major=self.causal and classify_layout(self.input) == "column",
        )
        num_m_tiles = DynamicInt(cdiv(self.input.shape[-2], config.block_m))
        arguments: list[Any] = [operands, get_batch_sizes(self.input), num_m_tiles]
        options: dict[str, Any] = {"BLOCK_N": config.block_n, "num_warps": config.num_warps, "num_stages": 1}
        options["maxnreg"] = self._get_maxnreg(config)
        grid = num_row_tiles * num_splits
        if config.method == "single_pass":
            plan.add_launch(softmax_single_pass_kernel, num_row_tiles, *arguments, BLOCK_M=config.block_m, **options)
            return
        num_partials = grid * config.block_m
        partials = allocate_temporary((num_partials,), torch.int64)
        arguments += [partials, DynamicInt(num_splits)]
        if config.method == "multi_cta":
            clear_grid = cdiv(num_partials, 1024)
            plan.add_launch(clear_partials_kernel, clear_grid, partials, DynamicInt(num_partials), BLOCK_SIZE=1024)
            # The interpreter runs programs sequentially, so a second poll cannot succeed.
            options["max_poll_count"] = DynamicInt(1 if plan.device.interpreted else _MAX_POLL_COUNT)
            options["NUM_THREADS"] = config.num_warps * plan.device.warp_size
            plan.add_launch(softmax_multi_cta_kernel, grid, *arguments, **options)
            return
        arguments.append(DynamicInt(tiles_per_split))
        options |= {"BLOCK_M": config.block_m, "MAX_SPLITS": config.max_splits}
        for is_second_pass in (False, True):
            plan.add_launch(softmax_two_pass_kernel, grid, *arguments, IS_SECOND_PASS=is_second_pass, **options)


def _get_column_major_candidates(m: int, n: int, max_per_thread: int) -> Iterator[SoftmaxConfig]:
    """Every row spans all warps, so fewer warps with more elements per thread make the reductions cheaper."""
    heights = [min(m, block_m) for block_m in (16, 64, max(2048 // n, 64))]
    large_tile_height = min(m, max(8192 // n, 16), 64)
    tiles = [(block_m, 16) for block_m in heights] + [(large_tile_height, 32), (large_tile_height, max_per_thread)]
    for block_m, per_thread in tiles:
        if block_m * n <= 512 * max_per_thread:
            yield SoftmaxConfig("single_pass", block_m, n, min(max(block_m * n // (32 * per_thread), 1), 16))
    if n > 64:
        for block_m in heights:
            for num_warps in (4, 8):
                yield SoftmaxConfig("two_pass", block_m, 1024 * num_warps // block_m, num_warps)


def _get_scalar_row_candidates(m: int, n: int, can_align_rows: bool) -> Iterator[SoftmaxConfig]:
    """Fewer threads per row need fewer shuffles, but store shorter contiguous segments."""
    thread_counts = (8, 16) if n <= 64 else (16, 32) if n <= 256 else (32,)
    for tile_size, max_warps, threads_per_row in ((256, 1, thread_counts), (1024, 1, ()), (2048, 4, thread_counts)):
        if block_m := min(tile_size // n, m):
            config = SoftmaxConfig("single_pass", block_m, n, min(max_warps, cdiv(block_m * n, 256)))
            yield from (config._replace(threads_per_row=min(count, n)) for count in threads_per_row)
            if can_align_rows:
                yield config._replace(align_rows=True)


def _copy_if_transposed(plan: Plan, view: Tensor, output: Tensor) -> Tensor:
    """Copy long column-major rows if `output` is row-major, since no tile shape coalesces the accesses to both."""
    is_transposed = "column" in classify_layout(view) and "row" in classify_layout(output)
    is_large = view.numel() >= _MIN_COPY_ELEMENTS and view.shape[-1] > 1024
    is_broadcast = get_distinct_bytes(view) < view.nbytes  # a copy would be far larger than the input
    return plan_copy(plan, view) if is_transposed and is_large and not is_broadcast else view


def plan_softmax(plan: Plan, dim: int, task: SoftmaxTask) -> None:
    """Add `task` along `dim`. Its tensors all have one shape, of any rank."""
    names, views = zip(*task.get_views().items(), strict=True)
    moved = [view.movedim(dim, -1) if view.ndim else view for view in views]
    merged = merge_dims(moved, kept_ndim=min(2 if task.causal else 1, task.input.ndim), min_ndim=2)
    fields: dict[str, Any] = dict(zip(names, merged, strict=True))
    output = next(view for name, view in fields.items() if name in task.output_names)
    for name in ("input", "grad_output"):
        if name in fields:
            fields[name] = _copy_if_transposed(plan, fields[name], output)
    input = fields["input"]
    m, n = input.shape[-2:]
    is_contiguous = all(view.is_contiguous() and view.storage_offset() == 0 for view in fields.values())
    is_scalar = n * input.itemsize % 8 > 0
    # Aligning adds up to 7 columns, which is not worth a tile of twice the width.
    is_profitable = n % 8 > 0 if n > 4096 else is_scalar and 32 < n <= next_power_of_two(n) - 7
    align_rows = is_contiguous and task.mask is None and is_profitable
    task = replace(task, has_scalar_rows=is_scalar and n <= 1024 and "column" not in classify_layout(input))
    parts = [fields]
    if align_rows and input.ndim == 2 and not task.causal and m > 8 and m * n > 2**22 and m * n % 8:
        # The last vector would extend past the tensor, so the last m % 8 rows are a separate, unaligned task.
        row_ranges = slice(m - m % 8), slice(m - m % 8, m)
        parts = [{name: view[rows] for name, view in fields.items()} for rows in row_ranges]
    for part in parts:
        plan.add_task(replace(task, **part, has_unaligned_rows=align_rows and part["input"].numel() % 8 == 0))

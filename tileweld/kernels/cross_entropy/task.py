"""Search space, cost model and launches of the cross-entropy kernel."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweld.autotune.cost_model import HOST_US, LAUNCH_US, estimate_streaming_time
from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.common.tiles import Matrix, get_batch_sizes, make_matrix
from tileweld.kernels.common.views import merge_dims
from tileweld.kernels.cross_entropy.kernel import ClassRange, LossArguments, cross_entropy_kernel
from tileweld.kernels.cross_entropy.options import LOSS_SCALE, CrossEntropyOptions
from tileweld.kernels.cross_entropy.statistics import CrossEntropyConstants, CrossEntropyGrid, partial_statistics_kernel
from tileweld.kernels.softmax.addressing import SoftmaxOperands
from tileweld.planning.arguments import ConstexprInt, DynamicInt
from tileweld.planning.layouts import allocate_temporary, classify_layout
from tileweld.planning.plan import Plan
from tileweld.planning.task import Task
from tileweld.sizes import cdiv, next_power_of_two

_MAX_SPLITS = 64
# (elements, num_warps)
_TILES = ((1024, 1), (1024, 4), (2048, 1), (2048, 4), (4096, 2), (4096, 4), (4096, 8), (8192, 8), (16384, 16))


class CrossEntropyConfig(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    # Of a persistent kernel: few, so that their rows stay in L2 between the passes. 0 for one program per work item.
    programs_per_sm: int


class SplitRowConfig(NamedTuple):
    """For few long rows: `partial_statistics_kernel` first reduces each tile of rows with several programs."""

    block_m: int
    block_n: int
    num_warps: int

    @property
    def num_stages(self) -> int:
        return 1

    @property
    def programs_per_sm(self) -> int:
        return 0


type _Config = CrossEntropyConfig | SplitRowConfig


@dataclass(frozen=True, eq=False)
class CrossEntropyTask(Task):
    """Computes the losses of [batch..., m, classes] logits, their gradient, or both. See `LossArguments`.

    Without `grad_losses`, the caller must later multiply `grad_logits` by the reduced loss's gradient and by the
    `grad_scale` of `plan_loss_reduction`.
    """

    stored_name = "CrossEntropy"
    logits: Tensor
    target: Tensor
    options: CrossEntropyOptions
    losses: Tensor | None = None
    denominator_terms: Tensor | None = None
    statistics: Tensor | None = None
    saved_statistics: Tensor | None = None  # the `statistics` of an earlier task
    grad_losses: Tensor | None = None
    grad_scale: Tensor | None = None
    grad_logits: Tensor | None = None
    first_class: int | None = None  # with `saved_statistics`: `logits` is a slice of `class_count` classes
    class_count: int | None = None
    pads_grad: bool = False
    has_unaligned_rows: bool = False  # contiguous rows whose length is not a multiple of 8
    output_names = ("losses", "denominator_terms", "statistics", "grad_logits")

    def get_kernels(self) -> tuple[Any, ...]:
        return cross_entropy_kernel, partial_statistics_kernel

    def get_buckets(self) -> tuple[int, ...]:
        *batch, m, n = self.logits.shape
        return tuple(map(next_power_of_two, (math.prod(batch), m, n)))

    def iterate_fields(self) -> Iterator[tuple[str, Any]]:
        """All slices of the classes share one tuning key."""
        for name, value in super().iterate_fields():
            yield name, value is not None if name in ("first_class", "class_count") else value

    def initialize_scratch(self, get_tensor: Callable[[Tensor], Tensor]) -> None:
        get_tensor(self.target).copy_(torch.arange(self.target.shape[-2])[:, None] % self.logits.shape[-1])
        if self.saved_statistics is not None:
            get_tensor(self.saved_statistics).abs_().add_(1)

    @property
    def _computes_statistics(self) -> bool:
        return self.saved_statistics is None

    @property
    def _num_passes(self) -> int:
        return self._computes_statistics + (self.grad_logits is not None)

    @property
    def _is_column_major(self) -> bool:
        return "column" in classify_layout(self.logits)

    def get_candidates(self, device: DeviceProperties) -> Iterator[_Config]:
        batch_count, m, n = self.get_buckets()
        min_heights: tuple[int, ...] = (1,)
        if self._is_column_major:  # a tile needs at least 16 rows for coalesced loads
            m = max(m, 16)
            min_heights = 16, min(m, 64)
        tiles = set()
        for (tile_size, max_warps), min_block_m in itertools.product(_TILES, min_heights):
            block_n = min(n, tile_size // min_block_m)
            block_m = min(tile_size // block_n, m)
            if tile_size <= 4096 or (self._computes_statistics and block_m == 1):
                tiles.add((block_m, block_n, min(max_warps, max(block_m * block_n // 256, 1))))
        for block_m, block_n, num_warps in sorted(tiles):
            yield CrossEntropyConfig(block_m, block_n, num_warps, 1, 0)
            has_few_rows = batch_count * m < 4 * device.sm_count * block_m
            if self.grad_logits is None and has_few_rows and n >= 8 * block_n and num_warps >= 4:
                yield SplitRowConfig(block_m, block_n, num_warps)
            if self._num_passes == 2 and n >= 16384 and num_warps >= 8:
                for num_stages, programs_per_sm in itertools.product((1, 3), (1, 2)):
                    yield CrossEntropyConfig(block_m, block_n, num_warps, num_stages, programs_per_sm)

    def _get_partition(self, device: DeviceProperties, config: _Config) -> tuple[CrossEntropyGrid, int, int]:
        """Return (grid, programs of `cross_entropy_kernel`, programs per work item of `partial_statistics_kernel`)."""
        *batch, m, n = self.logits.shape
        num_m_tiles, num_n_tiles = cdiv(m, config.block_m), cdiv(n + 7 * self.has_unaligned_rows, config.block_n)
        num_work_items = math.prod(batch) * num_m_tiles * (1 if self._computes_statistics else num_n_tiles)
        num_programs = min(config.programs_per_sm * device.sm_count or num_work_items, num_work_items)
        num_splits = 1
        if isinstance(config, SplitRowConfig):
            num_splits = min(cdiv(8 * device.sm_count, num_work_items), num_n_tiles, _MAX_SPLITS)
        return CrossEntropyGrid(num_work_items, num_m_tiles, num_n_tiles), num_programs, num_splits

    def estimate_time(self, device: DeviceProperties, config: _Config) -> float:
        grid, num_programs, num_splits = self._get_partition(device, config)
        max_resident = device.sm_count * device.threads_per_sm // (2 * config.num_warps * device.warp_size)
        row_tile_bytes = config.block_m * self.logits.shape[-1] * self.logits.itemsize
        working_set_bytes = min(num_programs, max_resident) * row_tile_bytes
        l2_miss_rate = (self._num_passes == 2) * min(working_set_bytes / device.l2_bytes, 1) ** 2
        tiles_per_item = cdiv(grid.num_n_tiles, num_splits) * self._num_passes if self._computes_statistics else 1
        tile_size = config.block_m * config.block_n
        return (HOST_US + LAUNCH_US) * isinstance(config, SplitRowConfig) + estimate_streaming_time(
            device,
            traffic_bytes=self.get_min_bytes() + l2_miss_rate * self.logits.numel() * self.logits.itemsize,
            program_count=num_programs * num_splits,
            num_warps=config.num_warps,
            tile_size=tile_size,
            tiles_per_program=cdiv(grid.num_work_items, num_programs) * tiles_per_item,
            num_stages=config.num_stages,
            shared_memory_bytes=(config.num_stages - 1) * tile_size * self.logits.itemsize,
            instructions_per_element=7.5,
            registers_per_element=1.5 if self.options.label_smoothing is None else 3,
        )

    def _make_constants(self, config: _Config) -> CrossEntropyConstants:
        per_thread = config.block_m * config.block_n // (32 * config.num_warps)
        # Each 16-byte load of column-major logits holds only one element of a row.
        row_elements = max(per_thread * self.logits.itemsize // 16, 1) if self._is_column_major else 8
        sizes = config.block_m, config.block_n, config.num_stages, min(row_elements, config.block_n, 8), _MAX_SPLITS
        return CrossEntropyConstants._make([*map(ConstexprInt, sizes), self._is_column_major])

    def _make_loss_arguments(self, config: _Config) -> LossArguments:
        def make_row_values(view: Tensor | None) -> Matrix | None:
            """A tile of one row has no vector loads of these, so the kernel is not specialized on the row count."""
            matrix = make_matrix(view)
            return matrix._replace(rows=DynamicInt(matrix.rows)) if matrix and config.block_m == 1 else matrix

        is_sliced = self.first_class is not None
        return LossArguments(
            target=make_row_values(self.target),
            grad_losses=make_row_values(self.grad_losses),
            losses=self.losses,
            denominator_terms=self.denominator_terms,
            statistics=self.statistics if self._computes_statistics else self.saved_statistics,
            grad_scale=self.grad_scale,
            loss_scale=LOSS_SCALE if self.grad_losses is None else None,
            class_range=ClassRange(DynamicInt(self.first_class), DynamicInt(self.class_count)) if is_sliced else (),
            computes_statistics=self._computes_statistics,
            pads_grad=self.pads_grad,
        )

    def add_launches(self, plan: Plan, config: _Config) -> None:
        grid, num_programs, num_splits = self._get_partition(plan.device, config)
        vector_size = 8 if self.has_unaligned_rows else None
        logits, grad_logits = (make_matrix(view, vector_size) for view in (self.logits, self.grad_logits))
        keywords: dict[str, Any] = {
            "operands": SoftmaxOperands(logits, out=grad_logits, align_rows=self.has_unaligned_rows),
            "options": self.options.to_kernel_argument(),
            "partials": None,
            "batch_sizes": get_batch_sizes(self.logits),
            "grid": CrossEntropyGrid(*map(DynamicInt, grid)),
            "constants": self._make_constants(config),
            "num_warps": config.num_warps,
            "num_stages": 1,
        }
        if isinstance(config, SplitRowConfig):
            *batch, m, _ = self.logits.shape
            partials = allocate_temporary((4 * math.prod(batch), m, _MAX_SPLITS), torch.float32)[..., :num_splits]
            keywords["partials"] = make_matrix(partials)._replace(cols=DynamicInt(num_splits))
            plan.add_launch(partial_statistics_kernel, num_programs * num_splits, **keywords)
        # Triton compiles the assertion on labels only with `debug`.
        keywords |= {"debug": True, "sanitize_overflow": False}
        plan.add_launch(cross_entropy_kernel, num_programs, args=self._make_loss_arguments(config), **keywords)


def plan_cross_entropy(plan: Plan, task: CrossEntropyTask) -> None:
    """Add `task`. Its logits have any rank with classes last; `target` and `grad_losses` broadcast to their rows."""
    row_views = [
        None if view is None else view[..., None].expand(task.logits.shape) for view in (task.target, task.grad_losses)
    ]
    logits, grad_logits, *row_views = merge_dims([task.logits, task.grad_logits, *row_views], kept_ndim=1, min_ndim=2)
    target, grad_losses = (None if view is None else view[..., :1] for view in row_views)
    is_coaligned = all(
        view.stride() == logits.stride() and view.storage_offset() * view.itemsize % 16 == 0
        for view in (logits, grad_logits)
        if view is not None
    )
    n = logits.shape[-1]
    has_unaligned_rows = task.pads_grad or (is_coaligned and logits.stride(-1) == 1 and n % 8 > 0 and n > 32)
    views = {"logits": logits, "target": target, "grad_losses": grad_losses, "grad_logits": grad_logits}
    plan.add_task(replace(task, **views, has_unaligned_rows=has_unaligned_rows))

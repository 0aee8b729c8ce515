"""The pointwise kernel's search space, cost model and launch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tileweld.autotune.cost_model import HOST_US, LAUNCH_US, estimate_column_sum_time, estimate_streaming_time
from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.common.reductions import get_group_count
from tileweld.kernels.common.tiles import get_batch_sizes, make_coaligned_matrices
from tileweld.kernels.epilogue import Epilogue, Kind
from tileweld.kernels.epilogue.params import allocate_epilogue_sums, make_epilogue_params
from tileweld.kernels.pointwise.kernel import KSplits, pointwise_kernel
from tileweld.planning.arguments import DynamicInt
from tileweld.planning.layouts import classify_layout
from tileweld.planning.plan import Plan
from tileweld.planning.task import Task
from tileweld.sizes import cdiv, next_power_of_two

# (elements, num_warps)
_TILES = ((512, 2), (1024, 4), (2048, 4), (4096, 4), (4096, 8))
_FLOAT32_TILES = ((512, 4), *_TILES)  # still 16 bytes per thread
_SPLIT_K_TILES = ((128, 1), (256, 2), (512, 4), (1024, 4))


class PointwiseConfig(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    programs_per_sm: int  # 0: one tile per program


@dataclass(frozen=True, eq=False)
class PointwiseTask(Task):
    """out = epilogue(input) on views of shape [batch..., m, n]. If `out` is wider, `input` is padded with zeros."""

    stored_name = "Pointwise"
    input: Tensor
    out: Tensor | None
    epilogue: Epilogue
    reduces_splits: bool = False  # `input` has a leading dimension of split-K partial results, which is summed

    @property
    def output_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return "out", *self.epilogue.get_output_paths()

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.input.shape[self.reduces_splits :] if self.out is None else self.out.shape

    @property
    def _column_sum_count(self) -> int:
        return self.epilogue.count_tensors(Kind.COLUMN_SUM)

    def get_kernels(self) -> tuple[Any, ...]:
        return pointwise_kernel, *self.epilogue.get_kernels()

    def get_buckets(self) -> tuple[int, ...]:
        *batch, m, n = self._shape
        return tuple(map(next_power_of_two, (math.prod(batch), m, n)))

    def get_candidates(self, device: DeviceProperties) -> Iterator[PointwiseConfig]:
        _, max_m, max_n = self.get_buckets()
        transposes = any(view.ndim > 1 and "column" in classify_layout(view) for view in self.get_views().values())
        # A narrow tile can cover all rows, so that its column sums need no second launch.
        sum_widths = (32, 256, 1024) if max_m <= 512 else (256, 1024)
        is_float32 = all(view is None or view.itemsize == 4 for view in (self.input, self.out))
        shapes = set()
        for size, num_warps in _SPLIT_K_TILES if self.reduces_splits else _FLOAT32_TILES if is_float32 else _TILES:
            for width in (32, 64) if transposes else sum_widths if self._column_sum_count else (256, 1024, size):
                block_m = min(max(size // min(width, max_n), 1), max_m)
                shapes.add((block_m, min(size // block_m, max_n), num_warps))
        for shape in sorted(shapes):
            for programs_per_sm in (2, 4, 8) if self._column_sum_count else (0,):
                yield PointwiseConfig(*shape, programs_per_sm)

    def _partition(self, device: DeviceProperties, config: PointwiseConfig) -> tuple[int, int, int, int]:
        """Return (batch_count, m_tiles, n_tiles, group_count). A group is a program's share of the tiles along m."""
        *batch, m, n = self._shape
        batch_count, m_tiles, n_tiles = math.prod(batch), cdiv(m, config.block_m), cdiv(n, config.block_n)
        group_count = m_tiles
        if config.programs_per_sm:
            group_count = get_group_count(m_tiles, config.programs_per_sm * device.sm_count // (batch_count * n_tiles))
        return batch_count, m_tiles, n_tiles, group_count

    def _get_maxnreg(self, config: PointwiseConfig) -> int | None:
        if self.reduces_splits:
            return 128  # otherwise ptxas may spill to raise occupancy
        # Without a limit, ptxas can use a few more registers than eight programs per SM allow. An epilogue with more
        # than one input tile and one column sum would spill in 64.
        count = self.epilogue.count_tensors
        is_light = (
            all(view.itemsize == 2 and classify_layout(view) == "row" for view in self.get_views().values())
            and max(count(Kind.ROW_VECTOR), count(Kind.TILE), count(Kind.COLUMN_SUM)) <= 1
            and not count(Kind.OUTPUT_TILE, Kind.ROW_SUM)
        )
        return 64 if config == (2, 1024, 4, 8) and is_light else None

    def estimate_time(self, device: DeviceProperties, config: PointwiseConfig) -> float:
        batch_count, m_tiles, n_tiles, group_count = self._partition(device, config)
        *_, m, n = self._shape
        column_sums, row_sums = self._column_sum_count, self.epilogue.count_tensors(Kind.ROW_SUM)
        partial_sum_count = column_sums * batch_count * group_count * n * (batch_count * group_count > 1)
        partial_sum_count += row_sums * n_tiles * batch_count * m * (n_tiles > 1)
        reduction_us = column_sums * estimate_column_sum_time(*config[:3])
        reduction_us += (HOST_US + LAUNCH_US) * (partial_sum_count > 0)
        return reduction_us + estimate_streaming_time(
            device,
            traffic_bytes=self.get_min_bytes() + 5.2 * partial_sum_count,
            program_count=batch_count * group_count * n_tiles,
            num_warps=config.num_warps,
            tile_size=config.block_m * config.block_n,
            tiles_per_program=cdiv(m_tiles, group_count),
            instructions_per_element=6.8 if self.epilogue.activation else 5.6,
            registers_per_element=1.3 + 5 * (self.epilogue.count_tensors(Kind.TILE) > 0) + 0.5 * column_sums,
            round_trips=1 + self.reduces_splits * self.input.shape[0] / 11,
        )

    def add_launches(self, plan: Plan, config: PointwiseConfig) -> None:
        batch_count, m_tiles, n_tiles, group_count = self._partition(plan.device, config)
        first_split = self.input[0] if self.reduces_splits else self.input
        input, out = make_coaligned_matrices(first_split, self.out)
        assert input is not None
        widest_dtype = max((view.dtype for view in self.get_outputs()), key=lambda dtype: dtype.itemsize)
        with allocate_epilogue_sums(plan, self.epilogue, batch_count * group_count, n_tiles) as partial_sums:
            plan.add_launch(
                pointwise_kernel,
                batch_count * group_count * n_tiles,
                input._replace(pointer=self.input),  # spans all splits, which may need 64-bit offsets
                make_epilogue_params(self.epilogue, out, self._shape, widest_dtype, partial_sums),
                KSplits(DynamicInt(self.input.shape[0]), self.input.stride(0)) if self.reduces_splits else None,
                get_batch_sizes(first_split),
                (DynamicInt(m_tiles), DynamicInt(n_tiles), DynamicInt(group_count)),
                BLOCK_M=config.block_m,
                BLOCK_N=config.block_n,
                SINGLE_GROUP=self.get_buckets()[:2] == (1, 1),
                num_warps=config.num_warps,
                num_stages=1,
                maxnreg=self._get_maxnreg(config),
            )

"""Search space, cost model and launches of decode attention."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweld.autotune.cost_model import HOST_US, LAUNCH_US, smooth_max
from tileweld.hardware.occupancy import compute_occupancy
from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.attention.kernel import (
    AttentionOptions,
    SoftmaxState,
    decode_attention_kernel,
    merge_attention_splits_kernel,
)
from tileweld.kernels.common.tiles import get_batch_sizes, make_matrix, make_vector
from tileweld.kernels.norm import RowNorm
from tileweld.planning.arguments import DynamicInt
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import Plan
from tileweld.planning.symbolic import get_minimum
from tileweld.planning.task import Task
from tileweld.sizes import cdiv, next_power_of_two

_BLOCK_M = 16  # query heads per program; the smallest tile of `tl.dot`
_MAX_SPLITS = 128
_MIN_SPLIT_KEYS = 128
_MERGE_BLOCK_N = 32
_MAX_STAGE_BYTES = 32 * 1024  # one tile of keys and one of values


class DecodeAttentionConfig(NamedTuple):
    block_n: int  # keys
    num_warps: int
    num_stages: int
    programs_per_sm: int  # split the keys until there are this many; 0 disables splitting


@dataclass(frozen=True, eq=False)
class DecodeAttentionTask(Task):
    """`q` and `out` are [batch, kv_heads, group, head_dim]. The other matrices have those two batch dimensions."""

    stored_name = "DecodeAttention"
    q: Tensor
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    positions: Tensor
    starts: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    q_norm: RowNorm | None
    k_norm: RowNorm | None
    options: AttentionOptions
    out: Tensor
    # The last row of each cache. It stands for the row that is written, whose index only the device knows.
    written_keys: Tensor
    written_values: Tensor
    output_names = ("out", "written_keys", "written_values")

    @property
    def _max_key_count(self) -> int:
        capacity, window = self.k_cache.shape[2], self.options.window
        return capacity if window is None else get_minimum(capacity, window)

    @property
    def _block_d(self) -> int:
        return max(next_power_of_two(self.q.shape[3]), 16)

    @property
    def _programs_per_split(self) -> int:
        return math.prod(self.q.shape[:2]) * cdiv(self.q.shape[2], _BLOCK_M)

    def get_kernels(self) -> tuple[Any, ...]:
        return decode_attention_kernel, merge_attention_splits_kernel

    def get_buckets(self) -> tuple[int, ...]:
        return next_power_of_two(self._programs_per_split), next_power_of_two(self._max_key_count), self._block_d

    def get_unread_bytes(self) -> float:
        return 2 * self.written_keys.nbytes * (self.k_cache.shape[2] - self._max_key_count)

    def initialize_scratch(self, get_tensor: Callable[[Tensor], Tensor]) -> None:
        """Time full caches."""
        get_tensor(self.positions).fill_(self.k_cache.shape[2] - 1)

    def get_candidates(self, device: DeviceProperties) -> Iterator[DecodeAttentionConfig]:
        for block_n in (16, 32, 64, 128):
            stage_bytes = self._get_stage_bytes(block_n)
            if (stage_bytes >= _MAX_STAGE_BYTES // 2 or block_n == 128) and stage_bytes <= _MAX_STAGE_BYTES:
                for num_stages in (1, 2) if device.warp_size == 64 else (1, 2, 3, 4):
                    yield from (DecodeAttentionConfig(block_n, 4, num_stages, count) for count in (0, 1, 2, 4))

    def _get_stage_bytes(self, block_n: int) -> int:
        return 2 * block_n * self._block_d * self.q.itemsize

    def _get_split_count(self, device: DeviceProperties, config: DecodeAttentionConfig) -> int:
        split_count = get_minimum(config.programs_per_sm * device.sm_count // self._programs_per_split, _MAX_SPLITS)
        return max(get_minimum(split_count, cdiv(self._max_key_count, _MIN_SPLIT_KEYS)), 1)

    def get_workspace_bytes(self, device: DeviceProperties, config: DecodeAttentionConfig) -> int:
        split_count = self._get_split_count(device, config)
        return 0 if split_count == 1 else 4 * split_count * self.q.numel()

    def estimate_time(self, device: DeviceProperties, config: DecodeAttentionConfig) -> float:
        """The constants are nominal, and not fitted to sweeps."""
        split_count, stage_bytes = self._get_split_count(device, config), self._get_stage_bytes(config.block_n)
        shared_bytes = stage_bytes * config.num_stages + 2 * _BLOCK_M * self._block_d * self.q.itemsize
        blocks_per_sm = compute_occupancy(device, 128, config.num_warps, shared_bytes).blocks_per_sm
        if not blocks_per_sm or (config.programs_per_sm and split_count == 1):
            return math.inf
        wave_count = cdiv(self._programs_per_split * split_count, device.sm_count * blocks_per_sm)
        tile_count = cdiv(cdiv(self._max_key_count, split_count), config.block_n)
        tile_us = smooth_max(1 / max(config.num_stages - 1, 0.5), 0.15 + stage_bytes / 6e4)
        kernel_us = smooth_max(self.get_min_bytes() / device.bytes_per_us, wave_count * (2 + tile_count * tile_us))
        return LAUNCH_US + kernel_us + (HOST_US + LAUNCH_US + 0.01 * split_count) * (split_count > 1)

    def add_launches(self, plan: Plan, config: DecodeAttentionConfig) -> None:
        batch_size, kv_head_count, group_size, head_dim = self.q.shape
        split_count, partials = self._get_split_count(plan.device, config), None
        if split_count > 1:
            shape = batch_size, kv_head_count, split_count, group_size
            partials = [allocate_temporary((*shape, width), torch.float32) for width in (head_dim, 1, 1)]
        window = self.options.window
        plan.add_launch(
            decode_attention_kernel,
            (batch_size * kv_head_count * split_count, cdiv(group_size, _BLOCK_M)),
            *map(make_matrix, (self.q, self.k, self.v, self.k_cache, self.v_cache)),
            *map(make_vector, (self.positions, self.starts)),
            *map(make_matrix, (self.cos, self.sin)),
            *(norm and norm.to_kernel_argument() for norm in (self.q_norm, self.k_norm)),
            None if partials else make_matrix(self.out),
            partials and SoftmaxState(*map(make_matrix, partials)),
            self.options._replace(window=None if window is None else DynamicInt(self._max_key_count)),
            (*get_batch_sizes(self.q), DynamicInt(split_count)),
            BLOCK_M=_BLOCK_M,
            BLOCK_N=config.block_n,
            BLOCK_D=self._block_d,
            HAS_Q_NORM=self.q_norm is not None,
            HAS_K_NORM=self.k_norm is not None,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            debug=True,  # Triton compiles the assertion on `positions` only with it
            sanitize_overflow=False,
        )
        if partials:
            out = self.out[:, :, :, None]
            plan.add_launch(
                merge_attention_splits_kernel,
                (batch_size * kv_head_count * group_size, cdiv(head_dim, _MERGE_BLOCK_N)),
                SoftmaxState(*(make_matrix(view.movedim(2, 3)) for view in partials)),
                make_matrix(out),
                get_batch_sizes(out),
                BLOCK_M=max(next_power_of_two(split_count), 32),
                BLOCK_N=_MERGE_BLOCK_N,
                num_warps=4,
                num_stages=1,
            )

"""Search space, cost model and launch of the RoPE kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tileweld.autotune.cost_model import estimate_streaming_time
from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.rope.kernel import HeadTensor, RopeSizes, rope_kernel
from tileweld.planning.arguments import DynamicInt
from tileweld.planning.plan import Plan
from tileweld.planning.task import Task
from tileweld.sizes import cdiv, next_power_of_two

_MAX_BLOCK_FEATURES = 1024


def _make_head_tensor(view: Tensor | None) -> HeadTensor | None:
    if view is None:
        return None
    strides = (stride if size > 1 else 0 for size, stride in zip(view.shape, view.stride(), strict=True))
    return HeadTensor(view, *strides)


class RopeConfig(NamedTuple):
    block_m: int  # tokens
    block_h: int  # heads
    num_warps: int


@dataclass(frozen=True, eq=False)
class RopeTask(Task):
    """`cos` and `sin` are [batch or 1, seq_len, rotary_dim]. In backward, either `q` or `k` may be None."""

    stored_name = "Rope"
    cos: Tensor
    sin: Tensor
    q: Tensor | None
    q_out: Tensor | None
    k: Tensor | None
    k_out: Tensor | None
    backward: bool
    output_names = ("q_out", "k_out")

    @property
    def _sizes(self) -> RopeSizes:
        batch, _, seq_len, head_dim = (self.k if self.q is None else self.q).shape
        head_counts = (DynamicInt(0 if view is None else view.shape[1]) for view in (self.q, self.k))
        half_dim = self.cos.shape[-1] // 2
        return RopeSizes(DynamicInt(batch * seq_len), DynamicInt(seq_len), *head_counts, half_dim, head_dim)

    @property
    def _feature_counts(self) -> tuple[int, int]:
        """The number of features in each rotated half, and the number of unrotated features."""
        sizes = self._sizes
        return sizes.half_dim, sizes.head_dim - 2 * sizes.half_dim

    def get_kernels(self) -> tuple[Any, ...]:
        return (rope_kernel,)

    def get_buckets(self) -> tuple[int, ...]:
        sizes = self._sizes
        blocks = (count and min(next_power_of_two(count), _MAX_BLOCK_FEATURES) for count in self._feature_counts)
        return next_power_of_two(sizes.num_tokens), next_power_of_two(sizes.num_q_heads + sizes.num_k_heads), *blocks

    def get_candidates(self, device: DeviceProperties) -> Iterator[RopeConfig]:
        num_tokens, num_heads, block_half, block_unrotated = self.get_buckets()
        width = max(block_half, block_unrotated // 2)
        configs = set()
        for tile_size in (512, 1024, 2048):
            block_m = min(max(tile_size // width, 1), num_tokens)
            num_warps = min(max(block_m * width // 256, 1), 16)  # one 16-byte load per thread and half
            configs |= {RopeConfig(block_m, block_h, num_warps) for block_h in (1, 2, 4) if block_h <= num_heads}
        yield from sorted(configs)

    def _get_program_count(self, config: RopeConfig) -> int:
        sizes = self._sizes
        num_groups = cdiv(sizes.num_q_heads, config.block_h) + cdiv(sizes.num_k_heads, config.block_h)
        return cdiv(sizes.num_tokens, config.block_m) * num_groups

    def estimate_time(self, device: DeviceProperties, config: RopeConfig) -> float:
        _, _, block_half, _ = self.get_buckets()
        return estimate_streaming_time(
            device,
            traffic_bytes=self.get_min_bytes() * (1 + 0.2 / config.block_h),
            program_count=self._get_program_count(config),
            num_warps=config.num_warps,
            tile_size=2 * config.block_m * config.block_h * block_half,
            instructions_per_element=5 + 6 / config.block_h,
            registers_per_element=0.6 + 2 / config.block_h,
        )

    def add_launches(self, plan: Plan, config: RopeConfig) -> None:
        _, _, block_half, block_unrotated = self.get_buckets()
        plan.add_launch(
            rope_kernel,
            (self._get_program_count(config), cdiv(max(self._feature_counts), _MAX_BLOCK_FEATURES)),
            *map(_make_head_tensor, (self.q, self.q_out, self.k, self.k_out, self.cos[:, None], self.sin[:, None])),
            self._sizes,
            BLOCK_M=config.block_m,
            BLOCK_H=config.block_h,
            BLOCK_HALF=block_half,
            BLOCK_UNROTATED=block_unrotated,
            BACKWARD=self.backward,
            num_warps=config.num_warps,
            num_stages=1,
        )

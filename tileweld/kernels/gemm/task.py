"""The GEMM task, whose candidates come from every kernel, and `plan_gemm`, which builds it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tileweld.hardware.properties import DeviceProperties
from tileweld.kernels.common import tma
from tileweld.kernels.common.views import merge_dims, try_view
from tileweld.kernels.epilogue import Epilogue, bind_column_sums, make_scale_epilogue
from tileweld.kernels.gemm import copies, cublas, scheduler
from tileweld.kernels.gemm.generic import bf16x6 as generic_bf16x6
from tileweld.kernels.gemm.generic import config as generic
from tileweld.kernels.gemm.generic import gemv
from tileweld.kernels.gemm.operand import Operand
from tileweld.kernels.gemm.problem import GemmProblem, KSegment, NSegment, validate_problem
from tileweld.kernels.gemm.sm90 import bf16x6 as sm90_bf16x6
from tileweld.kernels.gemm.sm90 import config as sm90
from tileweld.kernels.norm import RowNorm
from tileweld.kernels.pointwise import plan_column_sum_reduction, pointwise_kernel
from tileweld.planning.layouts import classify_layout
from tileweld.planning.plan import Plan

type GemmConfig = generic.GenericGemmConfig | sm90.Sm90GemmConfig | sm90_bf16x6.Sm90Bf16x6Config | cublas.CublasConfig

# For source hashes. A kernel's own hash does not cover the functions that it takes as arguments.
GEMM_KERNELS = (*generic.KERNELS, *generic_bf16x6.KERNELS, *gemv.KERNELS, *scheduler.KERNELS, sm90.SOURCE)
_NONPORTABLE_CONFIGS = sm90.Sm90GemmConfig, sm90_bf16x6.Sm90Bf16x6Config, generic_bf16x6.GenericBf16x6Config
# An operand that needs no cast appears in the tuning key as a tensor does: `a=bfloat16:row`.
_UNCAST_OPERAND = re.compile(r"(\S+)\.data=(\w+):(\S+) \1\.dtype=torch\.\2\b")


@dataclass(frozen=True, eq=False)
class GemmTask(GemmProblem):
    stored_name = "Gemm"

    @property
    def quick_trial_count(self) -> int:  # type: ignore[override]
        """Large tiles are slow to compile, and the cost model ranks them well."""
        return 4 if self.get_flops() > 1e10 else 6

    def get_tuning_key(self) -> str:
        misaligned = (name for name in "ab" if tma.is_sector_misaligned(getattr(self, name).data))
        key = _UNCAST_OPERAND.sub(r"\1=\2:\3", super().get_tuning_key())
        return key + "".join(f" {name}-sector-misaligned" for name in misaligned)

    def get_kernels(self) -> tuple[Any, ...]:
        return *GEMM_KERNELS, pointwise_kernel, *self.epilogue.get_kernels()

    def get_candidates(self, device: DeviceProperties) -> Iterator[GemmConfig]:
        for module in (sm90, sm90_bf16x6, generic_bf16x6, generic, gemv, cublas):
            yield from module.get_candidates(self, device)

    def estimate_time(self, device: DeviceProperties, config: GemmConfig) -> float:
        return config.estimate_time(self, device)

    def get_workspace_bytes(self, device: DeviceProperties, config: GemmConfig) -> int:
        return config.get_workspace_bytes(self, device)

    def is_portable(self, config: GemmConfig) -> bool:
        return not isinstance(config, _NONPORTABLE_CONFIGS)

    def add_launches(self, plan: Plan, config: GemmConfig) -> None:
        config.add_launches(plan, self)


def uses_tf32(dtype: torch.dtype, device: DeviceProperties) -> bool:
    return dtype == torch.float32 and device.supports_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def plan_gemm(
    plan: Plan,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    dtype: torch.dtype,
    epilogue: Epilogue | None = None,
    *,
    norm: RowNorm | None = None,
    column_sums: Tensor | None = None,
    extra_n_segments: tuple[NSegment, ...] = (),
    a_row_sums: Tensor | None = None,
    b_up: Tensor | None = None,
    extra_k_segments: Sequence[tuple[Tensor, Tensor]] = (),
    merges_batches: bool = False,
    scale: Tensor | None = None,
) -> None:
    """Add out = epilogue(norm(a) @ b) to `plan`, with MMA inputs in `dtype`. Batch dimensions broadcast.

    `scale` is a one-element tensor that multiplies `out`, in place of an `epilogue`. `column_sums` binds the
    epilogue's argument of that name. GemmProblem describes the rest.
    """
    if scale is not None and epilogue is not None:
        raise ValueError("A GEMM cannot combine scale with epilogue")
    # A column-major `out` is computed as b.mT @ a.mT. `a_row_sums` then needs another pass over `a`, which costs more
    # than transposing a small result.
    is_transposable = epilogue is None and column_sums is None and not (norm or extra_n_segments or extra_k_segments)
    if is_transposable and "column" in classify_layout(out) and (a_row_sums is None or a.shape[-1] < 4 * out.shape[-1]):
        plan_column_sum_reduction(plan, a.mT, a_row_sums)
        a, b, out, a_row_sums = b.mT, a.mT, out.mT, None
    epilogue = bind_column_sums(epilogue or (None if scale is None else make_scale_epilogue(scale)), column_sums)
    epilogue.check_shapes(out.shape, unpadded_n=b.shape[-1])
    task = GemmTask(
        Operand(a, dtype),
        Operand(b, dtype),
        out,
        epilogue,
        norm,
        tf32=uses_tf32(dtype, plan.device),
        extra_n_segments=tuple(segment._replace(b=Operand(segment.b, dtype)) for segment in extra_n_segments),
        a_row_sums=a_row_sums,
        b_up=None if b_up is None else Operand(b_up, dtype),
        extra_k_segments=tuple(KSegment(*(Operand(data, dtype) for data in pair)) for pair in extra_k_segments),
        merges_batches=merges_batches,
    )
    if copies.is_large(task) and sm90.needs_separate_launches(task.n_segments, plan.device):
        validate_problem(task)  # the calls below see only the options that N segments support
        options: dict[str, Any] = {"norm": norm, "merges_batches": merges_batches}
        for segment, segment_epilogue in zip(task.n_segments, task.segment_epilogues, strict=True):
            plan_gemm(plan, a, segment.b.data, segment.out, dtype, segment_epilogue, a_row_sums=a_row_sums, **options)
            a_row_sums = None  # the segments share `a`
        return
    task = copies.prepare_operands(plan, task)
    views = [task.a.data, task.b.data, out, *epilogue.get_matrices(out.shape[-1])]
    a, b, out, *matrices = _merge_batch_dims(views, out.shape[:-2])
    epilogue = epilogue.with_matrices(matrices)
    task = replace(task, a=task.a._replace(data=a), b=task.b._replace(data=b), out=out, epilogue=epilogue)
    validate_problem(task)
    plan.add_task(task)


def _merge_batch_dims(views: list[Tensor], batch_shape: Sequence[int]) -> list[Tensor]:
    """Return (a, b, outputs...) with the fewest batch dimensions. If `b` is broadcast, the last one merges into M."""
    batch_views = [view.expand(*batch_shape, *view.shape[-2:])[..., 0, 0] for view in views]
    views = [
        view.as_strided(batch.shape + view.shape[-2:], batch.stride() + view.stride()[-2:])
        for view, batch in zip(views, merge_dims(batch_views, kept_ndim=0), strict=True)
    ]
    a, b, *outputs = views
    if b.ndim == 2 or b.stride(-3) != 0 or a.shape[-2] != outputs[0].shape[-2]:
        return views
    merged: list[Any] = [try_view(view, (*view.shape[:-3], -1, view.shape[-1])) for view in (a, *outputs)]
    if any(view is None for view in merged):
        return views
    return [merged[0], b[..., 0, :, :], *merged[1:]]

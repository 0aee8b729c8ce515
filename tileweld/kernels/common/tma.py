"""The host's side of the Gluon kernels: Hopper's tile geometry, which views TMA can copy, and their descriptors."""

from pathlib import Path
from typing import Any

from torch import Tensor

from tileweld.planning.arguments import TmaDescriptor
from tileweld.planning.layouts import classify_layout, get_element_span

SWIZZLE_BYTES = 128  # the width of the shared memory swizzle, and so of a K tile and of an epilogue subtile
MMA_M = 64  # rows of a warpgroup MMA
MMA_K_BYTES = 32  # of one MMA instruction, for every dtype
BOX_BYTES = MMA_M * SWIZZLE_BYTES  # one MMA tile of A, or one epilogue subtile
_ALIGNMENT_BYTES = 16
_SECTOR_BYTES = 32


def get_swizzle_width(itemsize: int) -> int:
    """Return the number of elements in SWIZZLE_BYTES."""
    return SWIZZLE_BYTES // itemsize


def read_sources(*kernel_files: str) -> str:
    """Return the text of Gluon kernels for a source hash, without importing Gluon."""
    return "".join(
        (Path(__file__).parents[1] / name).read_text(encoding="utf-8") for name in ("common/pipeline.py", *kernel_files)
    )


def with_two_batch_dims(view: Tensor) -> Tensor:
    return view[(None,) * (4 - view.ndim)]


def get_batched_dims(view: Tensor) -> tuple[bool, ...]:
    """Return, for each of a descriptor's two batch dimensions, whether `view` varies along it."""
    view = with_two_batch_dims(view)
    return tuple(view.shape[dim] > 1 and view.stride(dim) != 0 for dim in range(2))


def make_descriptor(view: Tensor | None, box_rows: int, box_cols: int) -> Any:
    """Return a descriptor of four dimensions, the contiguous one last. A broadcast dimension gets size 1."""
    from triton.experimental.gluon.language import NVMMASharedLayout

    if view is None:
        return None
    if classify_layout(view) == "column":
        view, box_rows, box_cols = view.mT, box_cols, box_rows
    is_indexed, view = (*get_batched_dims(view), True, True), with_two_batch_dims(view)
    sizes = [size if indexed else 1 for size, indexed in zip(view.shape, is_indexed, strict=True)]
    # TMA requires an aligned stride even for a dimension of size 1.
    strides = [stride if size > 1 else _ALIGNMENT_BYTES for size, stride in zip(sizes, view.stride(), strict=True)]
    layout = NVMMASharedLayout(swizzle_byte_width=SWIZZLE_BYTES, element_bitwidth=8 * view.itemsize, rank=4)
    return TmaDescriptor(view.as_strided(sizes, strides), (1, 1, box_rows, box_cols), layout)


def is_tma_compatible(view: Tensor, layouts: tuple[str, ...] = ("row", "column")) -> bool:
    return classify_layout(view) in layouts and 0 not in view.stride()[-2:]


def is_sector_misaligned(view: Tensor) -> bool:
    """Whether `view` has a large pitch that is not a multiple of the sector size, which slows TMA down."""
    pitch_bytes = max(view.stride()[-2:]) * view.itemsize
    is_aligned_matrix = classify_layout(view) in ("row", "column") and min(view.shape[-2:]) > 1
    return is_aligned_matrix and pitch_bytes > 512 and pitch_bytes % _SECTOR_BYTES > 0


def can_store(view: Tensor) -> bool:
    """TMA stores in units of 16 bytes, so a row that ends within one needs padding, which a single row may lack."""
    padding_bytes = -view.shape[-1] * view.itemsize % _ALIGNMENT_BYTES
    end = (view.storage_offset() + get_element_span(view)) * view.itemsize + padding_bytes
    is_padded = view.stride(-2) * view.itemsize % _ALIGNMENT_BYTES == 0 and end <= view.untyped_storage().nbytes()
    return classify_layout(view) == "row" and (not padding_bytes or is_padded)  # type: ignore[return-value]

"""Kernel limits that operators check without importing Triton."""

import torch


def supports_back_to_back(dtype: torch.dtype, *widths: int) -> bool:
    """Return whether the back-to-back GEMM kernels can hold whole rows of these widths in registers."""
    return dtype.itemsize == 2 and all(width <= 256 for width in widths)

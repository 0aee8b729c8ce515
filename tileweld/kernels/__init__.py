"""Device code, with each kernel's search space and launch. The modules import Triton, so they are imported lazily.

Kernels use no global constants, which would make Triton's cache keys depend on the order of compilation.
"""

import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tileweld.kernels import (
        attention,
        common,
        cross_entropy,
        epilogue,
        fused_mlp,
        gemm,
        norm,
        pointwise,
        rope,
        softmax,
    )

__all__ = [
    "attention",
    "common",
    "cross_entropy",
    "epilogue",
    "fused_mlp",
    "gemm",
    "norm",
    "pointwise",
    "rope",
    "softmax",
]


def __getattr__(name: str) -> ModuleType:
    if not name.isidentifier() or name.startswith("_") or importlib.util.find_spec(f"{__name__}.{name}") is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")

"""Detects a `TorchFunctionMode`, which may change the functions that a fused operator replaces."""

import inspect
from typing import Any

import torch
from torch.overrides import BaseTorchFunctionMode

from tileweld.compat.tracing import is_exporting_onnx

is_function_mode_enabled = torch._C._is_torch_function_mode_enabled

# The modes of `with torch.device(...)` and of torch.export change no result.
_TRANSPARENT_MODE_MODULES = (
    "torch.utils._device",
    "torch.fx.experimental.proxy_tensor",
    "torch._export.non_strict_utils",
    "torch.export._safeguard",
)


def get_mode_fallback_reason() -> str | None:
    """Return why the active modes need PyTorch's own functions, or None. Check `is_function_mode_enabled` first."""
    for index in range(torch._C._len_torch_function_stack()):
        mode = torch._C._get_function_stack_at(index)
        if type(mode).__module__ in _TRANSPARENT_MODE_MODULES:
            continue
        if type(mode) is _CheckpointReplay and not mode.is_at_fallback():
            continue
        if not torch.compiler.is_compiling():
            _record_fallback_in_checkpoint()
        return f"the TorchFunctionMode {type(mode).__name__} is active"
    return "torch.onnx.export is active" if is_exporting_onnx() else None


class _CheckpointReplay(BaseTorchFunctionMode):
    """Makes a non-reentrant checkpoint's recomputation fall back at the same calls as its forward pass.

    PyTorch recomputes without the forward pass's modes, and a fused call saves other tensors than the original code.
    Calls are identified by the number of tensors that were saved before them.
    """

    def __init__(self, frame: Any) -> None:
        self.recompute, self.recomputed_counts = frame.recompute_fn, frame.recomp_counter
        self.fallback_positions: set[int] = set()
        self.start_position = 0

    def __call__(self, *arguments: Any) -> None:
        self.start_position = sum(self.recomputed_counts.values())
        with self:
            self.recompute(*arguments)

    def is_at_fallback(self) -> bool:
        return sum(self.recomputed_counts.values()) - self.start_position in self.fallback_positions


def _record_fallback_in_checkpoint() -> None:
    pack_hook, _ = torch._C._autograd._top_saved_tensors_default_hooks(True) or (None, None)
    if getattr(pack_hook, "__qualname__", "").startswith("_checkpoint_hook."):
        frame = inspect.getclosurevars(pack_hook).nonlocals["frame"]  # type: ignore[arg-type]
        if not isinstance(frame.recompute_fn, _CheckpointReplay):
            frame.recompute_fn = _CheckpointReplay(frame)
        frame.recompute_fn.fallback_positions.add(len(frame.weak_holders))

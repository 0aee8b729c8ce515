"""Finds the operations that a CUDA graph cannot replay, without a capture: a failed one corrupts PyTorch's state."""

from typing import Any

import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_INDEXING_OPS = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_COPY_OPS = (_aten._to_copy, _aten.copy_)


class CaptureCheck(TorchDispatchMode):
    """Raises NotImplementedError at the first operation that synchronizes with the host or draws random numbers."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # in inference mode, composite operations arrive whole
            if op.namespace == "aten" and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if Tag.nondeterministic_seeded in op.tags:
            raise NotImplementedError(f"the model draws random numbers in {op}")
        if _may_synchronize(op, args):
            raise NotImplementedError(f"the model may synchronize with the host in {op}")
        result = op(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        if self.device.type != "cpu" and self._copies_between_devices(op, tensors):
            raise NotImplementedError(f"the model copies between devices in {op}")
        return result

    def _copies_between_devices(self, op: Any, tensors: list[Tensor]) -> bool:
        """A CPU scalar is passed as a kernel argument. `torch.tensor` has already copied when it calls lift_fresh."""
        is_copy = op.overloadpacket in _COPY_OPS
        has_other_device = any(tensor.device != self.device and (is_copy or tensor.ndim) for tensor in tensors)
        uses_device = any(tensor.device == self.device for tensor in tensors)
        return uses_device and (has_other_device or op.overloadpacket is _aten.lift_fresh)


def _may_synchronize(op: Any, args: Any) -> bool:
    if op.overloadpacket in _INDEXING_OPS:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    # Another library's operation declares nothing, and `_grouped_mm` reads its offsets on the host for most dtypes.
    is_opaque = op.namespace not in ("aten", "prim", "prims", "tileweld") or op.overloadpacket is _aten._grouped_mm
    return is_opaque or Tag.data_dependent_output in op.tags or Tag.dynamic_output_shape in op.tags

"""Counts the FLOPs and the memory traffic of eager PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import flop_registry

from bench.compat import TorchDispatchMode, tree_leaves
from tileweld.planning.layouts import get_distinct_bytes


class CostCounter(TorchDispatchMode):
    """Calls `run` once, and sums the costs of the ATen operators that it dispatches."""

    def __init__(self, run: Callable[[], object]) -> None:
        super().__init__()
        self.flops = self.bytes_read = self.bytes_written = 0
        with self:
            run()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **kwargs or {})
        if count_flops := flop_registry.get(function.overloadpacket):
            self.flops += count_flops(*args, **kwargs or {}, out_val=output)
        if not function.is_view and "_unsafe_view" not in function.name():
            self.bytes_read += _count_bytes(args)
            self.bytes_written += _count_bytes(output)
        return output


def _count_bytes(values: Any) -> int:
    return int(sum(get_distinct_bytes(value) for value in tree_leaves(values) if isinstance(value, Tensor)))

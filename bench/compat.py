"""The private PyTorch APIs that only the benchmarks use."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["TorchDispatchMode", "compile_with_inductor", "set_recompile_limit", "tree_leaves"]


def set_recompile_limit(limit: int) -> None:
    torch._dynamo.config.recompile_limit = limit


def compile_with_inductor(graph: Any, example_inputs: Any) -> Callable[..., Any]:
    """Compile a Dynamo graph together with its backward, which Inductor otherwise compiles on first use."""
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        return torch._dynamo.lookup_backend("inductor")(graph, example_inputs)

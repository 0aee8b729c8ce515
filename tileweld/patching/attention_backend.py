"""Avoids cuDNN's attention while a module's shapes keep changing.

On an H100, PyTorch selects cuDNN, which is fastest on a shape that it has seen but takes 85 ms to prepare a new one.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from tileweld.compat import attention
from tileweld.compat.dispatch_state import are_functorch_transforms_active
from tileweld.dispatch.key import get_autocast_dtype

_INITIAL_SHAPE_COUNT = 4  # enough for the full and the last batch of training and of evaluation
_STABLE_CALL_COUNT = 32  # consecutive calls, which amortize cuDNN's preparation to under 3 ms each
_MAX_SHAPE_COUNT = 256


@dataclass
class _ShapeHistory:
    """The shapes for which one module uses PyTorch's own choice of backend."""

    default_shapes: set[Hashable] = field(default_factory=set)
    # A recomputation must use the backend of its forward pass, so a shape never enters this set later or leaves it.
    checkpoint_shapes: set[Hashable] = field(default_factory=set)
    last_shape: Hashable = None
    repeat_count: int = 0

    def uses_default_backend(self, shape: Hashable) -> bool:
        if attention.may_be_recomputed():
            shapes, is_stable = self.checkpoint_shapes, False
        else:
            self.last_shape, self.repeat_count = shape, self.repeat_count + 1 if shape == self.last_shape else 1
            shapes, is_stable = self.default_shapes, self.repeat_count > _STABLE_CALL_COUNT
        if shape in shapes:
            return True
        if len(shapes) >= _INITIAL_SHAPE_COUNT and not is_stable:
            return False
        if len(shapes) >= _MAX_SHAPE_COUNT:
            shapes.pop()
        shapes.add(shape)
        return True


_histories: WeakKeyDictionary[Module, _ShapeHistory] = WeakKeyDictionary()


class _WithoutCudnn(TorchFunctionMode):
    """A mode applies to one thread, and reaches the call inside transformers' attention function."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_attention = kwargs or {}, function is F.scaled_dot_product_attention
        out = attention.try_attention_without_cudnn(*args, **kwargs) if is_attention else None
        return function(*args, **kwargs) if out is None else out


def run_attention(
    module: Module, function: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, mask: Any, /, **arguments: Any
) -> Any:
    """Return `function(q, k, v, mask, **arguments)`, where `function` calls `scaled_dot_product_attention`."""
    is_traced = torch.compiler.is_compiling() or are_functorch_transforms_active() or type(q) is not Tensor
    if is_traced or torch.are_deterministic_algorithms_enabled():
        return function(q, k, v, mask, **arguments)
    history = _histories.get(module) or _histories.setdefault(module, _ShapeHistory())
    if history.uses_default_backend((q.shape, k.shape)):
        return function(q, k, v, mask, **arguments)
    if (dtype := get_autocast_dtype(q)) is not None:  # the backends' own functions are below autocast
        q, k, v, mask = (_autocast_tensor(tensor, dtype) for tensor in (q, k, v, mask))
    if not attention.is_cudnn_default(q, k, v):
        return function(q, k, v, mask, **arguments)
    with _WithoutCudnn():
        return function(q, k, v, mask, **arguments)


def _autocast_tensor(tensor: Any, dtype: torch.dtype) -> Any:
    is_eligible = type(tensor) is Tensor and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if is_eligible else tensor

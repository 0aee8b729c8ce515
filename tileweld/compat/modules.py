"""Private parts of `torch.nn`: hook, parameter and submodule tables, module methods and functional utilities.

Attribute names are exported as constants where a wrapper function would add a call to every patched forward.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

# Keys of a module's `__dict__`.
FORWARD_HOOKS_KEY, PARAMETERS_KEY, SUBMODULES_KEY = "_forward_hooks", "_parameters", "_modules"
# What every module has, other than its mode, parameters and buffers.
BASE_MODULE_KEYS = frozenset(vars(Module())) - {"training", PARAMETERS_KEY, "_buffers"}
REPLICATE_METHOD = "_replicate_for_data_parallel"
# Methods of `nn.TransformerEncoderLayer` and `nn.Conv2d` that their `forward` calls.
SELF_ATTENTION_METHOD, FEED_FORWARD_METHOD = "_sa_block", "_ff_block"
CONVOLUTION_METHOD = "_conv_forward"

get_implicit_softmax_dim = F._get_softmax_dim  # type: ignore[attr-defined]

_torch_module = torch.nn.modules.module


def has_no_hooks(module: Module, ignore_forward_hooks: bool = False) -> bool:
    """Return whether no forward or backward hook is registered on `module` itself."""
    state = module.__dict__
    return not (
        (state["_forward_hooks"] and not ignore_forward_hooks)
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    )


def is_compiled(module: Module) -> bool:
    """Return whether `module.compile` was called."""
    return module.__dict__.get("_compiled_call_impl") is not None


def has_global_hooks() -> bool:
    """Return whether a forward or backward hook is registered for all modules."""
    return bool(
        _torch_module._global_forward_hooks
        or _torch_module._global_forward_pre_hooks
        or _torch_module._global_backward_hooks
        or _torch_module._global_backward_pre_hooks
    )


def to_additive_mask(mask: Tensor | None, name: str, dtype: torch.dtype) -> Tensor | None:
    """Convert a Boolean attention mask to zeros and -inf, with the validation of `nn.TransformerEncoderLayer`."""
    return F._canonical_mask(mask, name, None, "", dtype, check_other=False)

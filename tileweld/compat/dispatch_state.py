"""Reads the global and thread-local PyTorch state that decides how an operator call is executed."""

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# Aliases rather than wrappers, because repeated calls evaluate them.
are_deterministic_algorithms_enabled = torch._C._get_deterministic_algorithms
are_functorch_transforms_active = torch._C._are_functorch_transforms_active
get_dispatch_mode_count = torch._C._len_torch_dispatch_stack
get_fp32_precision = torch._C._get_fp32_precision_getter  # takes a backend and an op, such as "cuda", "matmul"
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_jit_tracing = torch._C._is_tracing

# The attribute of `torch.autograd.forward_ad` that is negative outside `dual_level`. Repeated calls read it directly.
FORWARD_AD_LEVEL = "_current_level"


def is_forward_ad_active() -> bool:
    return getattr(forward_ad, FORWARD_AD_LEVEL) >= 0


def is_flop_counter_active() -> bool:
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in _get_current_dispatch_mode_stack())


def has_dispatch_kernel(op_name: str, dispatch_key: str) -> bool:
    """Return whether an op, such as "aten::softmax.int", has a kernel for a key, such as "AutocastCUDA"."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op_name, dispatch_key)  # type: ignore[arg-type]

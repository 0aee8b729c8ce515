"""Copies the inputs that backward saves, where PyTorch would have saved a tensor derived from them instead.

Saving such an input itself raises an error that the original code does not: in backward if the input was modified
in place after forward, and in forward if it is an inference tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tileweld.dispatch.autograd import get_computed_gradient_names
from tileweld.dispatch.operator import Operator

type CopyDtypes = dict[int, torch.dtype]  # by the index of the input


def get_copy_dtypes(call: Operator, needs_grad: Sequence[bool]) -> CopyDtypes:
    """Return the inputs of `call` that must be copied before forward, with the dtype of each copy."""
    autocast_dtypes = {} if call.autocast is None else call.get_autocast_input_dtypes()
    copy_dtypes = {}
    for index, (name, tensor) in enumerate(zip(call.tensor_names, call.get_tensors(), strict=True)):
        if name in autocast_dtypes:
            copy_dtypes[index] = autocast_dtypes[name]
        elif tensor is not None and not torch.compiler.is_compiling() and tensor.is_inference():
            copy_dtypes[index] = tensor.dtype
    if not copy_dtypes or not any(needs_grad):
        return {}
    saved_names = call.get_saved_input_names(get_computed_gradient_names(call, needs_grad))
    return {index: dtype for index, dtype in copy_dtypes.items() if call.tensor_names[index] in saved_names}


def copy_inputs(tensors: Sequence[Any], copy_dtypes: CopyDtypes) -> list[Any]:
    copies = list(tensors)
    for index, dtype in copy_dtypes.items():
        copies[index] = tensors[index].to(dtype, copy=True)
    return copies

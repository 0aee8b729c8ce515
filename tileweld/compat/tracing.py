"""Detects which of PyTorch's tracers is running, and what it substitutes for tensors."""

import sys
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

# Tensor types that do not override any operator. Non-strict torch.export passes the last two to Python code.
TRACEABLE_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def assume_constant_result[Function](function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, without its import of Dynamo, which takes a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@assume_constant_result
def is_exporting_onnx() -> bool:
    onnx: Any = sys.modules.get("torch.onnx")
    return onnx is not None and onnx.is_in_onnx_export()

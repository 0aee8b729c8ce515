"""Defines a `torch.autograd.Function` with less host overhead than PyTorch's public interface has."""

from collections.abc import Callable
from typing import Any

import torch


def define_autograd_function(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """Return the `apply` of a new autograd function. It must not be called under torch.func."""
    # A compiled step may differentiate an eager call. `torch.compiler.disable` would add time to every backward.
    _skip_frame_in_dynamo(backward)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    # Bypass the Python wrappers of both directions, which cost microseconds and only add support for torch.func.
    function._backward_cls.apply = backward
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def _skip_frame_in_dynamo(function: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling `function` and the functions that it calls."""
    eval_frame = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))

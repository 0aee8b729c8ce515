"""Works around Inductor's handling of custom ops."""

import sys
from typing import Any

import torch


def register_inductor_fallback(op: Any) -> None:
    """Register `op` as an external call, as Inductor does for an op that has no lowering.

    Before PyTorch 2.14, Inductor first formats the op's input graph as a tree, for a log message. That takes time
    exponential in the number of residual blocks, and does not finish after a dozen of them.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if torch.__version__ < "2.14" and lowering is not None and op not in lowering.lowerings:
        lowering.make_fallback(op, lowering.tag_to_layout_constraint(lowering.get_layout_constraint_tag(op)))

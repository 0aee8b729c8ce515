"""The options of the cross-entropy loss, and the device functions that apply them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tileweld.kernels.common.activations import tanh
from tileweld.kernels.common.tiles import make_vector
from tileweld.planning.arguments import DynamicInt

# A gradient that is computed before its grad_output is known is scaled up to this magnitude, so that it does not
# underflow in float16.
LOSS_SCALE = 2.0**14


class CrossEntropyOptions(NamedTuple):
    class_weights: Any  # a tensor, or a Vector on the device
    weight_statistics: Any  # [2]: the sum of `class_weights`, and their largest finite magnitude
    ignore_index: int
    label_smoothing: float | None
    softcap: float | None
    trailing_constant: None = None  # Triton 3.6 can lose the constants of an inner tuple that no constant follows

    def to_kernel_argument(self) -> "CrossEntropyOptions":
        return self._replace(class_weights=make_vector(self.class_weights), ignore_index=DynamicInt(self.ignore_index))


@triton.jit
def apply_softcap(x: "tl.tensor", options: "CrossEntropyOptions") -> "tuple":
    """Return (softcap * tanh(x / softcap), its derivative), or (x, 1) without a softcap."""
    derivative = 1.0
    if options.softcap is not None:
        x, derivative = tanh(x * tl.div_rn(1.0, options.softcap))
        x *= options.softcap
    return x, derivative


@triton.jit
def load_class_weights(options: "CrossEntropyOptions", classes: "tl.tensor", load_mask: "tl.tensor") -> "tl.tensor":
    weights = 1.0
    if options.class_weights is not None:
        addresses = options.class_weights.pointer + classes * options.class_weights.stride
        weights = tl.load(addresses, load_mask, 0.0).to(tl.float32)
    return weights


@triton.jit
def load_max_class_weight(options: "CrossEntropyOptions") -> "tl.tensor":
    return 1.0 if options.class_weights is None else tl.load(options.weight_statistics + 1)

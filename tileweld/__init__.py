"""Fused Triton kernels behind PyTorch's own interfaces."""

from tileweld import nn
from tileweld.autotune.requests import tune
from tileweld.dispatch.custom_ops import GEMM_OPS
from tileweld.dispatch.tuned import tuned
from tileweld.ops.cross_entropy import cross_entropy
from tileweld.ops.decode_attention import decode_attention
from tileweld.ops.gated_activation import gated_activation
from tileweld.ops.gated_mlp import gated_mlp
from tileweld.ops.gelu import gelu
from tileweld.ops.linear import layer_norm_linear, linear
from tileweld.ops.linear_cross_entropy import linear_cross_entropy
from tileweld.ops.linears import linears
from tileweld.ops.matmul import matmul
from tileweld.ops.mlp import mlp
from tileweld.ops.norm import Norm, add_norm, layer_norm, rms_norm
from tileweld.ops.rope import rope
from tileweld.ops.softmax import log_softmax, softmax
from tileweld.patching import patch, unpatch
from tileweld.profiling.explain import explain

__version__ = "0.1.0"
__all__ = [
    "GEMM_OPS",
    "Norm",
    "add_norm",
    "cross_entropy",
    "decode_attention",
    "explain",
    "gated_activation",
    "gated_mlp",
    "gelu",
    "layer_norm",
    "layer_norm_linear",
    "linear",
    "linear_cross_entropy",
    "linears",
    "log_softmax",
    "matmul",
    "mlp",
    "nn",
    "patch",
    "rms_norm",
    "rope",
    "softmax",
    "tune",
    "tuned",
    "unpatch",
]

"""Leaf modules that are faster on their own, in any model."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tileweld.compat.modules import PARAMETERS_KEY
from tileweld.compat.tracing import TRACEABLE_TENSOR_TYPES
from tileweld.dispatch.key import get_autocast_dtype
from tileweld.ops.gelu import gelu
from tileweld.ops.linear import linear
from tileweld.ops.norm import Norm, normalize
from tileweld.patching.children import NORM_SPECS, NormSpec, get_parameters, read_norm
from tileweld.patching.rules.base import Arguments, Rule

_ALIGNMENT = 8  # elements; cuBLAS is several times slower on other sizes
_MIN_FEATURES = 64  # smaller GEMMs are too short for alignment to matter


class LeafRule(Rule):
    is_leaf = True


@dataclass(eq=False)
class NormRule(LeafRule):
    spec: NormSpec
    summary = "norm"

    def get_fallback_reason(self, module: Any) -> str | None:
        if module.__dict__.get("_fast_norm"):
            return "timm's fast norm is enabled"
        if len(module.__dict__.get("normalized_shape", ())) > 1:
            return "normalized_shape has more than one dimension"
        return None

    def supports_call(self, module: Any, input: Any, arguments: Arguments) -> bool:
        return type(input) in TRACEABLE_TENSOR_TYPES and read_norm(module, self.spec, input) is not None

    def run(self, module: Any, input: Tensor, arguments: Arguments) -> Tensor:
        return self._normalize(input, read_norm(module, self.spec, input))

    def _normalize(self, input: Tensor, norm: Any) -> Tensor:
        return normalize(input, norm)


class DecomposedRmsNormRule(NormRule):
    """transformers' RMSNorms, which ignore autocast. Llama's weight promotes the output dtype; Gemma's does not."""

    def _normalize(self, input: Tensor, norm: Any) -> Tensor:
        if input.dtype == norm.weight.dtype and get_autocast_dtype(input) is None:
            return normalize(input, norm)
        promoted_dtype = torch.promote_types(input.dtype, norm.weight.dtype)
        needs_copy = torch.is_grad_enabled() and input.dtype != torch.float32  # the original saves a float32 copy
        with torch.autocast(input.device.type, enabled=False):
            out = normalize(input.to(promoted_dtype, copy=needs_copy), Norm(norm.weight.to(promoted_dtype), *norm[1:]))
        return out.to(input.dtype) if norm.weight_offset else out


class ChannelNormRule(NormRule):
    """A norm over the channel dimension of NCHW images."""

    def supports_call(self, module: Any, input: Any, arguments: Arguments) -> bool:
        return super().supports_call(module, input.permute(0, 2, 3, 1), arguments)

    def run(self, module: Any, input: Tensor, arguments: Arguments) -> Tensor:
        return super().run(module, input.permute(0, 2, 3, 1), arguments).permute(0, 3, 1, 2)


class UnalignedLinearRule(LeafRule):
    summary = "linear of an unaligned size"

    def is_profitable(self, module: Any, parent: Module | None) -> bool:
        sizes = module.in_features, module.out_features
        return min(sizes) >= _MIN_FEATURES and any(size % _ALIGNMENT for size in sizes)

    def supports_call(self, module: Any, input: Any, arguments: Arguments) -> bool:
        return get_parameters(module) is not None

    def run(self, module: Any, input: Tensor, arguments: Arguments) -> Tensor:
        parameters = module.__dict__[PARAMETERS_KEY]
        return linear(input, parameters["weight"], parameters["bias"])


class DecomposedGeluRule(LeafRule):
    summary = "GELU"

    def run(self, module: Any, input: Tensor, arguments: Arguments) -> Tensor:
        return gelu(input, approximate="tanh")


class PatchEmbeddingRule(LeafRule):
    """Runs a convolution over disjoint patches as a linear layer, because cuDNN is slow for few input channels."""

    summary = "patch embedding as a linear layer"

    def is_profitable(self, module: Any, parent: Module | None) -> bool:
        """The output is channels-last, so patch only where the next operation is known to expect that layout."""
        return (
            parent is not None
            and _expects_channels_last(parent, module)
            and module.in_channels < _ALIGNMENT
            and _has_disjoint_patches(module)
        )

    def supports_call(self, module: Any, input: Any, arguments: Arguments) -> bool:
        patch_height, patch_width = module.kernel_size
        is_divisible = input.ndim == 4 and input.shape[2] % patch_height == 0 and input.shape[3] % patch_width == 0
        return (
            is_divisible
            and input.shape[1] == module.in_channels
            and _has_disjoint_patches(module)
            and get_parameters(module) is not None
        )

    def run(self, module: Any, input: Tensor, arguments: Arguments) -> Tensor:
        (batch, channels, height, width), (patch_height, patch_width) = input.shape, module.kernel_size
        shape = batch, channels, height // patch_height, patch_height, width // patch_width, patch_width
        patches = input.reshape(shape).permute(0, 2, 4, 1, 3, 5)
        return linear(patches.flatten(3), module.weight.flatten(1), module.bias).permute(0, 3, 1, 2)


def _expects_channels_last(parent: Any, convolution: Module) -> bool:
    parent_name = type(parent).__name__
    if parent_name == "PatchEmbed":  # timm's returns NCHW images in some configurations
        return getattr(parent, "flatten", None) is True or getattr(parent, "output_fmt", None) in ("NHWC", "NLC")
    next_class_names = [
        type(current).__name__ for previous, current in pairwise(parent.children()) if previous is convolution
    ]
    return parent_name == "ViTPatchEmbeddings" or next_class_names == ["LayerNorm2d"]


def _has_disjoint_patches(convolution: Any) -> bool:
    settings = convolution.stride, convolution.padding, convolution.dilation, convolution.groups
    return settings == (convolution.kernel_size, (0, 0), (1, 1), 1)


RULES: dict[str | None, Rule] = {
    **{code_name: NormRule(NORM_SPECS[code_name]) for code_name in ("nn.LayerNorm", "nn.RMSNorm", "timm.LayerNorm")},
    **{code_name: DecomposedRmsNormRule(NORM_SPECS[code_name]) for code_name in ("LlamaRMSNorm", "GemmaRMSNorm")},
    "timm.LayerNorm2d": ChannelNormRule(NORM_SPECS["timm.LayerNorm"]),
    "nn.Linear": UnalignedLinearRule(),
    "nn.Conv2d": PatchEmbeddingRule(),
    "NewGELUActivation": DecomposedGeluRule(),
    "FastGELUActivation": DecomposedGeluRule(),
}

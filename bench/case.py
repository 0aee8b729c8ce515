"""A benchmark case of one operator: its implementations, its inputs and its targets."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from bench import baselines
from bench.targets import Targets

type Function = Callable[..., Any]
_WEIGHT_DIMS = ("NK", "KN", "KK")


@dataclass
class BenchCase:
    operator: str
    sizes: dict[str, int]  # by dimension letter
    input_specs: str  # `DIMS` or `DIMS:KIND` for each tensor, as in "MK NK M:labels"; see `_make_input`
    tileweld: Function
    eager: Function
    extra_baselines: dict[str, Function] = field(default_factory=dict)
    # By implementation. A module's parameters are the floating-point inputs after the first.
    module_factories: dict[str, Callable[[], Module]] = field(default_factory=dict)
    forward_targets: Targets | None = field(default_factory=dict)  # None skips the pass
    training_targets: Targets | None = field(default_factory=dict)
    timers: tuple[str, ...] = ("device",)  # "device": CUDA graph replays; "wall": Python calls
    has_compile_baseline: bool = True
    has_baselines: bool = True  # False if they would run out of memory
    as_module: bool = False
    dtype: torch.dtype = torch.bfloat16
    layout: str = "contiguous"  # of the activations; or "sliced" from wider rows, or "transposed"
    group: str = ""  # in the random-shape benchmark: "seed N" or "scaling"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def get_name(self, timer: str) -> str:
        operator = f"nn.{type(self._make_module('tileweld')).__name__}" if self.as_module else self.operator
        attributes = (self.dtype_name, self.layout, f"{timer} time")
        non_default = [text for text in attributes if text not in ("bfloat16", "contiguous", "device time")]
        return ", ".join([f"{operator} {'×'.join(map(str, self.sizes.values()))}", *non_default])

    def make_implementations(self) -> dict[str, Function]:
        if not self.has_baselines:
            return {"tileweld": self.tileweld}
        compiled = {"compile": baselines.compile_static(self.eager)} if self.has_compile_baseline else {}
        return {"tileweld": self.tileweld, "eager": self.eager, **compiled, **self.extra_baselines}

    def bind_inputs(self, name: str, function: Function, inputs: list[Tensor]) -> Callable[[], Any]:
        """Return a call of implementation `name` on `inputs`. With `as_module`, it calls the module if there is one."""
        if not (self.as_module and name in self.module_factories):
            return functools.partial(function, *inputs)
        module, (first, *rest) = self._make_module(name), inputs
        weights = [tensor for tensor in rest if tensor.is_floating_point()]
        for (path, _), weight in zip(list(module.named_parameters()), weights, strict=True):
            parent_path, _, attribute = path.rpartition(".")
            setattr(module.get_submodule(parent_path), attribute, weight)
        return functools.partial(module, first, *(tensor for tensor in rest if not tensor.is_floating_point()))

    def make_inputs(self, device: str, training: bool) -> list[Tensor]:
        inputs = []
        for spec in self.input_specs.split():
            dims, _, kind = spec.partition(":")
            tensor = self._make_input(dims, kind, device).detach()
            if kind in ("", "heads"):
                tensor = Parameter(tensor, training) if inputs and self.as_module else tensor.requires_grad_(training)
            inputs.append(tensor)
        return inputs

    def _make_module(self, name: str) -> Module:
        with torch.device("meta"):
            return self.module_factories[name]()

    def _make_input(self, dims: str, kind: str, device: str) -> Tensor:
        """`kind` is "labels" (below N), "cos" or "sin" (RoPE tables), "heads" (a projection viewed per head) or ""."""
        shape = [self.sizes[dim] for dim in dims]
        if kind == "labels":
            return torch.randint(self.sizes["N"], shape, device=device)
        if kind in ("cos", "sin"):
            length, head_dim = shape
            frequencies = 1e4 ** (-torch.arange(0, head_dim, 2, device=device) / head_dim)
            angles = torch.arange(length, device=device).outer(frequencies).repeat(1, 1, 2)
            return getattr(angles, kind)().to(self.dtype)
        if kind == "heads":
            batch_size, length, num_heads, head_dim = shape
            projection = self._make_random([batch_size, length, num_heads * head_dim], self.layout, device)
            return projection.view(shape).transpose(1, 2)
        tensor = self._make_random(shape, self.layout if self.input_specs.startswith(dims) else "contiguous", device)
        return tensor.mul_(self.sizes["K"] ** -0.5) if dims in _WEIGHT_DIMS else tensor

    def _make_random(self, shape: list[int], layout: str, device: str) -> Tensor:
        randn = functools.partial(torch.randn, device=device, dtype=self.dtype)
        if layout == "sliced":
            return randn(*shape[:-1], 2 * shape[-1])[..., shape[-1] :]
        return randn(*shape[:-2], shape[-1], shape[-2]).mT if layout == "transposed" else randn(shape)

"""The base class of operators. `make_dispatcher` adds caching, autograd and torch.compile support to a subclass."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from tileweld import reference, settings
from tileweld.compat.dispatch_state import are_functorch_transforms_active, has_dispatch_kernel, is_forward_ad_active
from tileweld.hardware.properties import get_gpu_fallback_reason
from tileweld.planning.plan import Plan
from tileweld.planning.symbolic_view import get_dense_strides

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
KERNEL_DEVICE_TYPE = "cpu" if settings.is_interpreting() else "cuda"

type Gradients = dict[str, Tensor]  # by input name, for the inputs whose gradient backward must compute


@dataclass(eq=False)
class Operator(ABC):
    """The arguments of one call. A subclass declares its tensors as fields, the first never None, then its options.

    Fields that operators share are annotated in a base class that is not itself decorated as a dataclass.
    `forward` and `backward` see meta tensors. Under torch.compile, the `allocate_` methods see symbolic shapes.
    """

    autocast: torch.dtype | None  # None if autocast is disabled

    name: ClassVar[str]
    tensor_names: ClassVar[tuple[str, ...]]
    required_inputs: ClassVar[tuple[str, ...]]  # the tensors that may not be None
    num_saved_outputs: ClassVar[int] = 0  # the number of trailing outputs that backward also reads
    layout_preserving_inputs: ClassVar[tuple[str, ...]] = ()  # inputs whose gradient has their dimension order
    # Maps an input to the input whose gradient it shares, or to "output" for the first output's gradient.
    gradient_aliases: ClassVar[Mapping[str, str]] = {}
    non_differentiable_inputs: ClassVar[tuple[str, ...]] = ()  # the call falls back if one requires a gradient
    # Inputs that the kernels write. Such an operator has one output and no backward, so it falls back for gradients.
    mutated_inputs: ClassVar[tuple[str, ...]] = ()
    uses_gemm: ClassVar[bool] = False  # if so, plans depend on PyTorch's tf32 setting

    def __init_subclass__(cls) -> None:
        annotations = inspect.get_annotations(cls)
        if (base := cls.__bases__[0]) is not Operator:
            # `dataclass` would put inherited fields first. In a schema, a subclass's tensors follow the first input
            # and its options come last.
            first, *inherited = inspect.get_annotations(base).items()
            tensors = [
                (name, annotation) for name, annotation in annotations.items() if annotation in (Tensor, Tensor | None)
            ]
            cls.__annotations__ = annotations = dict([first, *tensors, *inherited, *annotations.items()])
        cls.tensor_names = tuple(
            name for name, annotation in annotations.items() if annotation in (Tensor, Tensor | None)
        )
        if cls.mutated_inputs:
            cls.non_differentiable_inputs = cls.tensor_names
        cls.required_inputs = tuple(name for name, annotation in annotations.items() if annotation is Tensor)

    @abstractmethod
    def compute_reference(self) -> Any:
        """Compute the outputs with PyTorch's operators."""

    @abstractmethod
    def check_arguments(self) -> str | None:
        """Return the name, value and constraint of an unsupported argument, or None. PyTorch then runs or raises."""

    @abstractmethod
    def allocate_outputs(self, training: bool) -> list[Tensor]:
        """Return uninitialized outputs, followed if `training` by the intermediates that backward needs."""

    def get_saved_input_names(self, grad_input_names: Collection[str]) -> Collection[str]:
        """Return the inputs whose values the gradients of `grad_input_names` depend on."""
        return self.tensor_names

    @abstractmethod
    def forward(self, plan: Plan, outputs: list[Tensor]) -> None:
        """Add the tasks that write `outputs` to `plan`."""

    def backward(
        self, plan: Plan, grads: list[Tensor], saved_intermediates: list[Tensor], gradients: Gradients
    ) -> None:
        """Add the tasks that write `gradients` to `plan`. `grads` holds the gradient of each output."""
        raise NotImplementedError(f"{self.name} has no backward kernels")

    @property
    def public_name(self) -> str:
        """The name in error messages. Several public functions may share the registered op `name`."""
        return self.name

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def passthrough_output_index(self) -> int | None:
        """The index of the output, if any, whose gradient flows to the first input unchanged."""
        return None

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.autocast or getattr(self, self.tensor_names[0]).dtype

    def get_activated_dtype(self, dtype: torch.dtype, activation: str | None) -> torch.dtype:
        """Return the dtype of `activation`'s output for an input of `dtype`. Autocast may square in float32."""
        is_upcast = self.autocast is not None and activation == "relu_squared" and _SQUARES_IN_FLOAT32
        return torch.float32 if is_upcast else dtype

    def get_max_peak_bytes(self, training: bool) -> float:
        """Return the memory that forward and backward may hold at once, if the operator guarantees a bound."""
        return math.inf

    def get_autocast_input_dtypes(self) -> dict[str, torch.dtype]:
        """Return the activations of which PyTorch's autocast saves a cast copy, with the dtype of Tileweld's copy."""
        return {}

    def get_gemm_input_dtypes(self, *names: str) -> dict[str, torch.dtype]:
        """Return `get_autocast_input_dtypes` for activations that are operands of a GEMM."""
        return {name: self.compute_dtype for name in names if getattr(self, name).dtype != self.compute_dtype}

    def get_dependencies(self, output_index: int) -> Collection[str]:
        """Return all inputs, differentiable or not, that an output depends on. Its backward sees zeros for the rest."""
        return self.tensor_names

    def get_tensors(self) -> list[Tensor | None]:
        return [getattr(self, name) for name in self.tensor_names]

    def get_options(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)[1 + len(self.tensor_names) :]]

    def with_tensors(self, tensors: Sequence[Tensor | None]) -> Self:
        named_tensors: dict[str, Any] = dict(zip(self.tensor_names, tensors, strict=True))
        return replace(self, **named_tensors)

    def allocate_gradient(self, name: str) -> Tensor:
        tensor = getattr(self, name)
        if name in self.layout_preserving_inputs:
            return allocate_dense_like(tensor, tensor.dtype)
        return tensor.new_empty(tensor.shape)

    def compute_reference_gradients(
        self, grads: list[Tensor], saved_intermediates: list[Tensor], grad_input_names: Sequence[str]
    ) -> Sequence[Tensor]:
        """Compute the gradients with PyTorch's operators, so that they are differentiable."""

        def compute_outputs(*inputs: Tensor) -> tuple[Tensor, ...]:
            named_inputs: dict[str, Any] = dict(zip(grad_input_names, inputs, strict=True))
            with torch.autocast(grads[0].device.type, self.autocast, self.autocast is not None):
                return as_tuple(replace(self, **named_inputs).compute_reference())

        inputs, create_graph = [getattr(self, name) for name in grad_input_names], torch.is_grad_enabled()
        if are_functorch_transforms_active():  # `requires_grad_` raises under a transform
            return torch.func.vjp(compute_outputs, *inputs)[1](tuple(grads))
        with torch.enable_grad():
            # Differentiate a new view of each input, or its gradient would include those of inputs computed from it.
            inputs = [tensor.view_as(tensor).requires_grad_() for tensor in inputs]
            pairs = zip(compute_outputs(*inputs), grads, strict=True)
        outputs, grad_outputs = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        return torch.autograd.grad(outputs, inputs, grad_outputs, create_graph=create_graph)

    def check_environment(self) -> str | None:
        """Return why no kernel can run on these tensors or in the current autograd state, or None."""
        if are_functorch_transforms_active() or is_forward_ad_active():
            return "torch.func or forward-mode differentiation is active"
        for name in self.tensor_names:
            tensor = getattr(self, name)
            if tensor is None:
                continue
            if tensor.device.type != KERNEL_DEVICE_TYPE:
                return f"{name} is on {tensor.device.type}"
            if tensor.is_floating_point() and tensor.dtype not in DTYPES:
                return f"{name} is {tensor.dtype}"
            if name in self.non_differentiable_inputs and tensor.requires_grad and torch.is_grad_enabled():
                return f"{name} needs a gradient"
            if tensor.numel() == 0:
                return f"{name} is empty"
        return get_gpu_fallback_reason(getattr(self, self.tensor_names[0]).device)

    def check_dtype_and_device(self, names: Sequence[str], same_dtype: bool) -> str | None:
        """Check that the named tensors are floating point and have the first's device and, if `same_dtype`, dtype."""
        first = getattr(self, names[0])
        for name in names:
            tensor = getattr(self, name)
            if tensor is None:
                continue
            if not tensor.is_floating_point():
                return f"{name} is {tensor.dtype}, expected a floating-point dtype"
            if tensor.device != first.device:
                return f"{name} is on {tensor.device} but {names[0]} is on {first.device}"
            if same_dtype and tensor.dtype != first.dtype:
                return f"{name} is {tensor.dtype} but {names[0]} is {first.dtype}"
        return None

    def check_shape(self, name: str, shape: Sequence[int]) -> str | None:
        tensor = getattr(self, name)
        if tensor is not None and tuple(tensor.shape) != tuple(shape):
            return f"{name} has shape {format_sizes(tensor.shape)}, expected {format_sizes(shape)}"
        return None

    def check_layer_arguments(
        self, weight_name: str, bias_name: str | None, feature_shape: Sequence[int]
    ) -> str | None:
        """Check a linear layer's weight and bias. `feature_shape` is the last dimension of its input, as a shape."""
        weight = getattr(self, weight_name)
        if weight is None:
            return None
        if not feature_shape:
            return "input has shape [], expected [..., in_features]"
        if weight.ndim != 2:  # a vector is valid, and older Dynamo cannot branch on a message with symbolic sizes
            return f"{weight_name} is {weight.ndim}-dimensional, expected shape [out_features, in_features]"
        if weight.shape[1] != feature_shape[0]:
            shape, feature_count = format_sizes(weight.shape), format_sizes(feature_shape[0])
            return f"{weight_name} has shape {shape} but its input has {feature_count} features"
        return bias_name and self.check_shape(bias_name, weight.shape[:1])

    @staticmethod
    def check_activation(activation: str | None) -> str | None:
        return reference.get_activation_error(activation)


def format_sizes(sizes: int | Sequence[int]) -> str:
    """Format a size or a shape for a fallback reason. Dynamo 2.11 cannot test a string that holds a symbolic size."""
    if torch.compiler.is_dynamo_compiling():
        return "..."
    return str(list(sizes) if isinstance(sizes, Sequence) else sizes)


def as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def require_int(name: str, value: int) -> int:
    """Call this before dispatch: 1.0 and True equal 1, so they would hit its cached plan and skip `check_arguments`."""
    if type(value) is not int and isinstance(value, float | bool):
        raise TypeError(f"{name} must be an int, not {value!r}")
    return value


def allocate_dense_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return an uninitialized dense tensor with the shape and dimension order of `tensor`."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return tensor.new_empty(tensor.shape, dtype=dtype)
    order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])
    return tensor.new_empty_strided(tensor.shape, get_dense_strides(tensor.shape, order), dtype=dtype)


def autocasts_to_float32(aten_name: str) -> bool:
    """Return whether autocast upcasts an ATen op to float32 on the kernels' device. It varies by device and version."""
    dispatch_key = f"Autocast{KERNEL_DEVICE_TYPE.upper()}"
    return has_dispatch_kernel(f"aten::{aten_name}", dispatch_key)


_SQUARES_IN_FLOAT32 = autocasts_to_float32("pow.Tensor_Scalar")

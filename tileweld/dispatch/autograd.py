"""Autograd for every operator: which tensors are saved, and how backward is dispatched."""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tileweld.compat.autograd_function import define_autograd_function
from tileweld.dispatch.cache import DispatchCache
from tileweld.dispatch.key import DispatchKey, Sizes, get_dispatch_key
from tileweld.dispatch.operator import Operator
from tileweld.dispatch.operator_plans import make_views, plan_backward, split_backward_tensors
from tileweld.dispatch.records import FallbackCall, record_call
from tileweld.planning.layouts import replace_sizes
from tileweld.planning.plan import Runner
from tileweld.planning.plan_cache import PlanCache

# Returns the gradients of `computed_names`, or None if kernels do not support the tensors.
type BackwardLauncher = Callable[["OperatorBackward", tuple[Any, ...]], Sequence[Tensor] | None]


class OperatorBackward:
    """The backward pass of the calls that have one dispatch key.

    `call` holds each input's layout, or at least its shape and dtype, and no memory. The methods' `tensors` argument
    is (*grad_outputs, *inputs, *saved_intermediates), with None for each input that was not saved.
    """

    def __init__(
        self, call: Operator, needs_grad: Sequence[bool], key: DispatchKey | None = None, saves_all_inputs: bool = False
    ) -> None:
        """`key` is that of an eager forward call, and None if backward calls the registered op."""
        self._family_call, self._key = call, key
        self.num_outputs = call.num_outputs
        self.computed_names = get_computed_gradient_names(call, needs_grad)
        self._grad_input_names = {name for name, needed in zip(call.tensor_names, needs_grad, strict=True) if needed}
        self.non_differentiable_output_indices = [
            index
            for index in range(call.num_outputs)
            if self._grad_input_names.isdisjoint(call.get_dependencies(index))
        ]
        self._first_saved_output_index = call.num_outputs - call.num_saved_outputs

        # Maps (None, *inputs) to the inputs, with None for those that are not saved.
        saved_names = call.tensor_names if saves_all_inputs else call.get_saved_input_names(self.computed_names)
        self._select_saved_inputs = itemgetter(
            *(index if name in saved_names else 0 for index, name in enumerate(call.tensor_names, 1))
        )
        # Maps (None, first grad_output, *computed gradients) to one gradient or None per input.
        source_names = [None, "output", *self.computed_names]
        sources = {name: call.gradient_aliases.get(name, name) for name in self._grad_input_names}
        self._select_gradients = itemgetter(*(source_names.index(sources.get(name)) for name in call.tensor_names))

        self._owner = key and (type(call), key[0], *self.computed_names)
        self._reset_caches()

    def _reset_caches(self) -> None:
        input_sizes = () if self._key is None else self._key[1]
        self._cache = DispatchCache(self._family_call.uses_gemm, PlanCache, self._owner, input_sizes)
        # By the indices of the outputs that have a gradient: their backward, and the inputs that they depend on.
        self._partial_backwards: dict[tuple[int, ...], tuple[OperatorBackward, set[str]]] = {}

    def with_sizes(self, sizes: Sizes) -> Self:
        """Return the backward pass of an eager call that differs only in `sizes`. `self` must not have run yet."""
        assert self._key is not None
        result = object.__new__(type(self))  # `copy.copy` takes several times as long
        result.__dict__ = self.__dict__ | {"_key": (self._key[0], sizes)}
        result._reset_caches()
        return result

    @functools.cached_property
    def call(self) -> Operator:
        call, layouts = self._family_call, cast("list[Any]", self._family_call.get_tensors())
        return call if self._key is None else call.with_tensors(replace_sizes(layouts, self._key[1]))

    @functools.cached_property
    def meta_outputs(self) -> list[Tensor]:
        return self.call.with_tensors(make_views(self.call.get_tensors())).allocate_outputs(False)

    def save_tensors(self, ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        ctx.operator_backward = self
        ctx.save_for_backward(*self._select_saved_inputs((None, *inputs)), *outputs[self._first_saved_output_index :])

    def launch_kernels(self, tensors: tuple[Any, ...]) -> Sequence[Tensor] | None:
        """The `BackwardLauncher` of eager calls."""
        if (gradients := self._cache.run(tensors, None)) is not None:
            return gradients
        key = get_dispatch_key(tensors, None, self.call.uses_gemm)
        if key is None:
            return None
        bucket_key = self._cache.get_bucket_key(key, tensors)
        run = plan_backward(self.call, tensors, self.computed_names, bucket_key, self.call.get_tensors())
        return self._cache.runners.insert(key, run)(*tensors)

    def compute_gradients(self, tensors: tuple[Any, ...], launch: BackwardLauncher) -> tuple[Tensor | None, ...]:
        """Return one gradient or None per input."""
        gradients: Sequence[Tensor] | None = ()
        if self.computed_names:
            gradients = None if torch.is_grad_enabled() else launch(self, tensors)
        if gradients is None:
            gradients = self._run_fallback(tensors)
        return self._select_gradients((None, tensors[0], *gradients))

    def compute_partial_gradients(
        self,
        grad_outputs: Sequence[Tensor | None],
        saved_tensors: Sequence[Any],
        meta_outputs: Sequence[Any],
        launch: BackwardLauncher,
    ) -> tuple[Tensor | None, ...]:
        """As `compute_gradients`, where some `grad_outputs` are None. `meta_outputs` give their shapes and dtypes."""
        call = self.call
        present_grads = {index: grad for index, grad in enumerate(grad_outputs) if grad is not None}
        if not present_grads:
            return (None,) * len(call.tensor_names)
        output_indices = tuple(present_grads)
        if output_indices not in self._partial_backwards:
            dependencies = {name for index in output_indices for name in call.get_dependencies(index)}
            needs_grad = [name in dependencies and name in self._grad_input_names for name in call.tensor_names]
            self._partial_backwards[output_indices] = OperatorBackward(call, needs_grad, self._key), dependencies
        partial_backward, dependencies = self._partial_backwards[output_indices]
        first_grad = present_grads[output_indices[0]]
        if output_indices == (call.passthrough_output_index,):
            return partial_backward._select_gradients((None, None, first_grad))
        # Zero the inputs that only unused outputs depend on: a NaN in one would propagate through a zero gradient.
        inputs = [
            tensor if tensor is None or name in dependencies else torch.zeros_like(tensor)
            for name, tensor in zip(call.tensor_names, saved_tensors, strict=False)
        ]
        materialized_grads = [
            first_grad.new_zeros(output.shape, dtype=output.dtype) if grad is None else grad
            for grad, output in zip(grad_outputs, meta_outputs, strict=True)
        ]
        return partial_backward.compute_gradients((*materialized_grads, *inputs, *saved_tensors[len(inputs) :]), launch)

    def unpack_tensors(self, tensors: tuple[Any, ...]) -> tuple[list[Tensor], list[Tensor | None], list[Tensor]]:
        """Return (grad_outputs, inputs, saved_intermediates), with a broadcast zero for each unsaved input."""
        grad_outputs, saved_inputs, saved_intermediates = split_backward_tensors(self.call, tensors)
        inputs = [
            torch.zeros((), dtype=meta_input.dtype, device=tensors[0].device).expand(meta_input.shape)
            if saved_input is None and meta_input is not None
            else saved_input
            for saved_input, meta_input in zip(saved_inputs, self.call.get_tensors(), strict=True)
        ]
        return grad_outputs, inputs, saved_intermediates

    def _run_fallback(self, tensors: tuple[Any, ...]) -> Sequence[Tensor]:
        if torch.is_grad_enabled():
            reason = "create_graph is True"
        else:
            reason = "a gradient is not a strided torch.Tensor, or a transform or tracer is active"
        record_call(FallbackCall(f"{self.call.name} backward", reason))
        grad_outputs, inputs, saved_intermediates = self.unpack_tensors(tensors)
        call = self.call.with_tensors(inputs)
        return call.compute_reference_gradients(grad_outputs, saved_intermediates, self.computed_names)


def get_computed_gradient_names(call: Operator, needs_grad: Sequence[bool]) -> list[str]:
    """Return the inputs whose gradients kernels compute. Every other required gradient is in `gradient_aliases`."""
    pairs = zip(call.tensor_names, needs_grad, strict=True)
    source_names = [call.gradient_aliases.get(name, name) for name, needed in pairs if needed]
    return [name for name in call.tensor_names if name in source_names]


def make_autograd_function(operator: type[Operator]) -> Callable[..., tuple[Tensor, ...]]:
    """Return `apply((run_forward, operator_backward), *inputs)`, which records the call in the autograd graph."""

    def forward(ctx: Any, passes: tuple[Runner, OperatorBackward], *inputs: Tensor | None) -> tuple[Tensor, ...]:
        run_forward, operator_backward = passes
        outputs = run_forward(*inputs)
        operator_backward.save_tensors(ctx, inputs, outputs)
        if operator_backward.num_outputs > 1:
            ctx.set_materialize_grads(False)
            ctx.mark_non_differentiable(
                *(outputs[index] for index in operator_backward.non_differentiable_output_indices)
            )
        return outputs[: operator_backward.num_outputs]

    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():  # compiled autograd inlines this function
            return torch.compiler.disable(backward)(ctx, *grad_outputs)
        operator_backward, launch = ctx.operator_backward, OperatorBackward.launch_kernels
        if len(grad_outputs) > 1 and any(grad is None for grad in grad_outputs):
            return None, *operator_backward.compute_partial_gradients(
                grad_outputs, ctx.saved_tensors, operator_backward.meta_outputs, launch
            )
        return None, *operator_backward.compute_gradients(grad_outputs + ctx.saved_tensors, launch)

    return define_autograd_function(f"Tileweld{operator.__name__}", forward, backward)

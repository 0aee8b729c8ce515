"""Plans the forward and backward passes of an operator call, in which each tensor is replaced by its layout."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tileweld.dispatch.buckets import BucketKey
from tileweld.dispatch.key import Sizes
from tileweld.dispatch.operator import Operator
from tileweld.planning.layouts import get_layout, make_view
from tileweld.planning.plan import Plan, Runner

if TYPE_CHECKING:  # they import Triton
    from tileweld.dispatch.runner import PlanRequest
    from tileweld.runtime.compiler import CompilationJob


def get_layouts(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if tensor is None else get_layout(tensor) for tensor in tensors]


def make_views(layouts: Sequence[Any]) -> list[Any]:
    return [None if layout is None else make_view(layout) for layout in layouts]


def split_backward_tensors(call: Operator, tensors: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Split the flat argument list of a backward runner into (grad_outputs, inputs, saved_intermediates)."""
    start, end = call.num_outputs, call.num_outputs + len(call.tensor_names)
    return list(tensors[:start]), list(tensors[start:end]), list(tensors[end:])


def plan_forward(
    call: Operator,
    device: torch.device,
    training: bool,
    key: BucketKey | None,
    wrap_runner: Callable[[Runner, Sizes], Runner] | None = None,
) -> Runner:
    """Return a function from the real inputs to the outputs of `call`."""
    from tileweld.dispatch import bucket_planner, runner  # import Triton

    def make_request(layouts: Sequence[Any]) -> runner.PlanRequest:
        meta_call = call.with_tensors(inputs := make_views(layouts))
        # With symbols, this adds the guards that keep invalid or unsupported shapes from the plan.
        if reason := meta_call.check_arguments():
            raise RuntimeError(f"{call.name} does not support these arguments: {reason}")
        outputs = meta_call.allocate_outputs(training)

        def build_plan(plan: Plan) -> None:
            meta_call.forward(plan, outputs)

        return runner.PlanRequest(call.name, build_plan, inputs, outputs, meta_call.get_max_peak_bytes(training))

    input_layouts: list[Any] = call.get_tensors()
    return bucket_planner.make_runner(key, input_layouts, make_request, device, wrap_runner)


def plan_backward(
    call: Operator,
    tensors: Sequence[Any],
    grad_input_names: Sequence[str],
    key: BucketKey | None,
    input_layouts: Sequence[Any] = (),
) -> Runner:
    """Return a function from `tensors`, (*grad_outputs, *inputs, *saved_intermediates), to the named gradients.

    An input that was not saved is None in `tensors`. `input_layouts` must then hold the layouts of all inputs.
    """
    from tileweld.dispatch import bucket_planner  # imports Triton

    make_request = functools.partial(_make_backward_request, call, grad_input_names, len(tensors))
    return bucket_planner.make_runner(key, [*get_layouts(tensors), *input_layouts], make_request, tensors[0].device)


def prefetch_backward(call: Operator, device: torch.device, grad_input_names: Sequence[str]) -> None:
    """Let the kernels of `call`'s backward, for contiguous `grad_outputs`, compile while a call waits for others."""
    from tileweld.dispatch import runner  # imports Triton
    from tileweld.runtime import prefetch

    def predict_jobs() -> Iterator["CompilationJob"]:
        inputs = make_views(call.get_tensors())
        outputs = call.with_tensors(inputs).allocate_outputs(True)
        grad_outputs = [output.new_empty(output.shape) for output in outputs[: call.num_outputs]]
        layouts = get_layouts([*grad_outputs, *inputs, *outputs[call.num_outputs - call.num_saved_outputs :]])
        yield from runner.predict_jobs(_make_backward_request(call, grad_input_names, len(layouts), layouts), device)

    prefetch.add_prediction(predict_jobs())


def _make_backward_request(
    call: Operator, grad_input_names: Sequence[str], tensor_count: int, layouts: Sequence[Any]
) -> "PlanRequest":
    """`layouts` are those of the runner's `tensor_count` arguments, then optionally those of all inputs."""
    from tileweld.dispatch.runner import PlanRequest  # imports Triton

    views = make_views(layouts[:tensor_count])
    grad_outputs, inputs, saved_intermediates = split_backward_tensors(call, views)
    for index, layout in enumerate(layouts[tensor_count:]):
        if inputs[index] is None and layout is not None:
            inputs[index] = make_view(layout)
    meta_call = call.with_tensors(inputs)
    gradients = {name: meta_call.allocate_gradient(name) for name in grad_input_names}

    def build_plan(plan: Plan) -> None:
        meta_call.backward(plan, grad_outputs, saved_intermediates, gradients)

    max_peak_bytes = meta_call.get_max_peak_bytes(training=True) - sum(view.nbytes for view in saved_intermediates)
    return PlanRequest(f"{call.name} backward", build_plan, views, list(gradients.values()), max_peak_bytes)

"""Plans a case on meta tensors, for a GPU that need not be present."""

from unittest import mock

import torch

from tileweld.autotune import search
from tileweld.dispatch import dispatcher
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import Plan


def make_cost_model_plan(device, build_plan):
    """A substitute for `search.make_plan` that compiles nothing."""
    build_plan(plan := Plan(device, search.select_by_cost_model))
    return plan


def capture_call(case, dtype, **sizes):
    """Return the `Operator` of a case on meta tensors."""
    calls = []

    def record_call(call, *arguments):
        calls.append(call)
        return call.allocate_outputs(False)

    with (
        mock.patch.object(dispatcher, "get_dispatch_key", return_value=None),
        mock.patch.object(dispatcher, "run_fallback", record_call),
    ):
        case.function(
            *(
                allocate_temporary(shape, input_dtype).requires_grad_(input_dtype.is_floating_point)
                for shape, input_dtype in case.get_input_specs(dtype, **sizes)
            )
        )
    (call,) = calls
    return call.with_tensors([None if view is None else view.detach() for view in call.get_tensors()])


def get_grad_input_names(call):
    return [
        name
        for name, view in zip(call.tensor_names, call.get_tensors(), strict=True)
        if view is not None
        and view.is_floating_point()
        and name not in (*call.gradient_aliases, *call.non_differentiable_inputs)
    ]


def make_offline_plans(case, device, dtype=torch.bfloat16, **sizes):
    """Return the plans of inference, of forward in training, and of backward."""
    call = capture_call(case, dtype, **sizes)
    inference, forward, backward = (Plan(device, search.select_by_cost_model) for _ in range(3))
    call.forward(inference, call.allocate_outputs(False))
    outputs = call.allocate_outputs(True)
    call.forward(forward, outputs)
    grads = [allocate_temporary(output.shape, output.dtype) for output in outputs[: call.num_outputs]]
    call.backward(
        backward,
        grads,
        outputs[call.num_outputs - call.num_saved_outputs :],
        {name: call.allocate_gradient(name) for name in get_grad_input_names(call)},
    )
    return inference, forward, backward

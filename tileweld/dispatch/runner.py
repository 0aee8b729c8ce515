"""Builds and tunes a plan, and wraps its launcher with recording, out-of-memory retry and deferred tuning."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweld.autotune import scratch, search
from tileweld.dispatch import records
from tileweld.hardware.properties import DeviceProperties, get_device_properties
from tileweld.planning.layouts import get_distinct_bytes
from tileweld.planning.plan import Plan, Runner
from tileweld.runtime import launcher
from tileweld.runtime.compiler import CompilationJob

type PlanBuilder = Callable[[Plan], None]


class PlanRequest(NamedTuple):
    """One call to plan. `inputs` and `outputs` are meta tensors."""

    name: str
    build_plan: PlanBuilder
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    max_peak_bytes: float = math.inf  # a plan whose peak allocation exceeds it is rebuilt without a workspace


def make_plans(
    request: PlanRequest, device: DeviceProperties, make_plan: Callable[[DeviceProperties, PlanBuilder], Plan]
) -> list[Plan]:
    """Return the plan to run, preceded by the one that it replaces if that exceeded `max_peak_bytes`."""
    _, build_plan, inputs, outputs, max_peak_bytes = request
    plans = [make_plan(device, build_plan)]
    if max_peak_bytes < math.inf and launcher.get_peak_bytes(plans[0], inputs, outputs) > max_peak_bytes:
        plans.append(make_plan(replace(device, max_workspace_bytes=0), build_plan))
    return plans


def predict_jobs(request: PlanRequest, device: torch.device) -> Iterator[CompilationJob]:
    """Yield the compilations that `request` needs, except those that depend on the result of a sweep."""
    plan = make_plans(request, get_device_properties(device), search.predict_plan)[-1]
    for launch in plan.launches:
        if launch.is_triton and not (launch.choice and launch.choice.is_provisional):
            yield CompilationJob(launch, plan.device)


def make_runner(request: PlanRequest, device: torch.device, replan: Callable[..., Runner] | None = None) -> Runner:
    """Return a function from real inputs to real outputs that executes `request`.

    `replan` makes a new runner from a later call's tensors. Pass it if `request` references real tensors, which the
    runner must not keep alive.
    """
    properties = get_device_properties(device)
    return wrap_plan(request, make_plans(request, properties, search.make_plan)[-1], device, replan)


def wrap_plan(
    request: PlanRequest, plan: Plan, device: torch.device, replan: Callable[..., Runner] | None = None
) -> Runner:
    properties, run = get_device_properties(device), _generate_runner(request, plan)
    if can_reduce_workspace(request, plan):
        run = retry_on_out_of_memory(run, lambda: request, properties)
    scratch_sizes = [
        scratch.get_required_bytes(choice.task, properties) for choice in plan.choices if choice.is_provisional
    ]
    if not scratch_sizes and not properties.is_capturing:
        return run
    replan = replan or (lambda *tensors: make_runner(request, device))
    return _ProvisionalRunner(run, replan, properties, min(scratch_sizes, default=0))


def _generate_runner(request: PlanRequest, plan: Plan) -> Runner:
    name, _, inputs, outputs, _ = request
    run = launcher.generate_launcher(plan.launches, plan.device, inputs, outputs)
    if records.recorded_calls is None:
        return run
    accessed_storages = {view.untyped_storage() for launch in plan.launches for view in launch.get_views()}
    accessed_views = [
        view for view in (*inputs, *outputs) if view is not None and view.untyped_storage() in accessed_storages
    ]
    unread_bytes = sum(step.task.get_unread_bytes() for step in plan.steps)
    kernel_call = records.KernelCall(name, plan, sum(map(get_distinct_bytes, accessed_views)) - unread_bytes)

    def run_and_record(*tensors: Tensor | None) -> tuple[Any, ...]:
        real_outputs = run(*tensors)
        records.record_call(kernel_call)
        return real_outputs

    return run_and_record


def can_reduce_workspace(request: PlanRequest, plan: Plan) -> bool:
    is_unlimited = plan.device.max_workspace_bytes == math.inf
    return is_unlimited and launcher.has_temporaries(plan, request.inputs, request.outputs)


def retry_on_out_of_memory(run: Runner, get_request: Callable[[], PlanRequest], device: DeviceProperties) -> Runner:
    """Wrap `run`, so that a call that runs out of memory is repeated without a workspace.

    A plan with temporaries writes tensors that it allocates, or the same values again, so it can be repeated.
    """
    fallback: Runner | None = None

    def run_with_retry(*tensors: Tensor | None) -> tuple[Any, ...]:
        nonlocal fallback
        try:
            return run(*tensors)
        except torch.OutOfMemoryError:
            pass  # the traceback holds the first attempt's tensors until this block ends
        if fallback is None:
            request = get_request()
            plan = search.make_plan(replace(device, max_workspace_bytes=0), request.build_plan)
            fallback = _generate_runner(request, plan)
        return fallback(*tensors)

    return run_with_retry


@dataclass
class _ProvisionalRunner:
    """Runs a plan that was made during graph capture or with little free memory, until it can be tuned."""

    run: Runner
    replan: Callable[..., Runner] | None  # None once `run` is final
    device: DeviceProperties
    scratch_bytes: int  # needed to time or validate the smallest of the deferred tasks
    check_interval: int = 1  # in calls. It doubles, since querying free memory takes longer than a small call.
    calls_since_check: int = 0

    def __call__(self, *tensors: Tensor | None) -> tuple[Any, ...]:
        self.calls_since_check += 1
        replan = self.replan
        if replan is not None and self.calls_since_check >= self.check_interval and not self.device.is_capturing:
            self.check_interval, self.calls_since_check = 2 * self.check_interval, 0
            if scratch.can_allocate(self.scratch_bytes, self.device):
                runner = replan(*tensors)
                if isinstance(runner, _ProvisionalRunner):
                    self.run, self.scratch_bytes = runner.run, runner.scratch_bytes
                else:
                    self.run, self.replan = runner, None
        return self.run(*tensors)

"""Plans a call so that the plan also serves the other shapes of its bucket.

A family is the calls that differ only in sizes and strides. Its first call is planned for its exact shape. Each size
that has changed since is symbolic: a call that no existing plan serves is planned exactly, which selects the
configurations, and then again with symbols. See planning/symbolic.py.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tileweld.autotune import search
from tileweld.autotune.neighbors import Neighbor, make_neighbor
from tileweld.dispatch import buckets, records, runner
from tileweld.dispatch.buckets import Binder, BucketKey
from tileweld.dispatch.key import Sizes
from tileweld.dispatch.runner import PlanBuilder, PlanRequest
from tileweld.hardware.properties import DeviceProperties, get_device_properties
from tileweld.planning.arguments import TmaDescriptor
from tileweld.planning.layouts import TensorLayout, is_view, replace_sizes, use_symbolic_views
from tileweld.planning.plan import Choice, Plan, Runner
from tileweld.planning.plan_cache import make_plan_cache
from tileweld.planning.symbolic import SizeTrace, get_hint
from tileweld.planning.task import Task
from tileweld.runtime import launcher

type Layouts = Sequence[TensorLayout | None]
type RequestFactory = Callable[[Layouts], PlanRequest]
type RunnerWrapper = Callable[[Runner, Sizes], Runner]


class SymbolicPlanWarning(UserWarning):
    """A plan could not be shared between shapes. Results are unaffected, but each new shape is planned."""


@dataclass
class _Family:
    first_sizes: Sizes
    symbolic_indices: set[int] = field(default_factory=set)  # of the sizes that have changed
    choices: dict[tuple[int, int], dict[Any, Neighbor]] = field(default_factory=dict)  # by bucket, then by task

    def add_sizes(self, sizes: Sizes) -> None:
        changed_indices = {index for index, size in enumerate(sizes) if size != self.first_sizes[index]}
        self.symbolic_indices = self.symbolic_indices | changed_indices  # another thread may be reading the set

    def add_choices(self, bucket: tuple[int, int], choices: list[Choice]) -> None:
        new_choices = {(neighbor.key_fields, neighbor.buckets): neighbor for neighbor in map(make_neighbor, choices)}
        self.choices[bucket] = self.choices.get(bucket, {}) | new_choices

    def list_neighbors(self, bucket: tuple[int, int]) -> list[Neighbor]:
        row_bucket, width_bucket = bucket
        return [
            neighbor._replace(serves_adjacent_buckets=step != 0)
            for step in (-1, 0, 1)
            for neighbor in self.choices.get((row_bucket + step, width_bucket), {}).values()
        ]


_families = make_plan_cache()


def make_runner(
    key: BucketKey | None,
    layouts: Layouts,
    make_request: RequestFactory,
    device: torch.device,
    wrap_runner: RunnerWrapper | None = None,
) -> Runner:
    """Return a runner of `make_request(layouts)`, and add its plan to the bucket of `key` if it can be shared.

    `key.sizes` are those of `layouts`. `wrap_runner` is applied to every runner of the plan.
    """
    request = make_request(layouts)
    if key is None:
        return runner.make_runner(request, device)
    family = _families.get(key.family) or _families.insert(key.family, _Family(key.sizes))
    family.add_sizes(key.sizes)
    make_plan = functools.partial(search.make_plan, neighbors=family.list_neighbors(key.bucket))
    plans = runner.make_plans(request, properties := get_device_properties(device), make_plan)
    if _can_share(plans, properties):
        family.add_choices(key.bucket, plans[0].choices)
        if family.symbolic_indices:
            try:
                bind = _trace_plan(make_request, layouts, key.sizes, family.symbolic_indices, plans, wrap_runner)
            except Exception as error:
                message = f"Tileweld cannot share the plan of {request.name} between shapes: {error!r}"
                warnings.warn(message, SymbolicPlanWarning, stacklevel=2)
            else:
                buckets.add_binder(key, bind)
    run = runner.wrap_plan(request, plans[-1], device)
    return run if wrap_runner is None else wrap_runner(run, key.sizes)


def _can_share(plans: list[Plan], device: DeviceProperties) -> bool:
    """Return False for plans that `explain` records, and for those that a later call replaces by tuned ones."""
    choices = [choice for plan in plans for choice in plan.choices]
    if records.recorded_calls is not None or device.is_capturing:
        return False
    # The cost model ranks at the exact size, and a deterministic choice must not depend on which size came first.
    if torch.are_deterministic_algorithms_enabled() and any(choice.source == "cost model" for choice in choices):
        return False
    return not any(choice.is_provisional for choice in choices)


def _trace_plan(
    make_request: RequestFactory,
    layouts: Layouts,
    hints: Sizes,
    symbolic_indices: set[int],
    exact_plans: list[Plan],
    wrap_runner: RunnerWrapper | None,
) -> Binder:
    """Plan the call again with the choices of `exact_plans`, and with symbols for the sizes at `symbolic_indices`."""
    trace, remaining_plans, device = SizeTrace(), iter(exact_plans), exact_plans[0].device
    symbols = enumerate(map(trace.add_parameter, hints))
    symbolic_sizes = [symbol if index in symbolic_indices else symbol.specialize() for index, symbol in symbols]

    def replay_plan(device: DeviceProperties, build_plan: PlanBuilder) -> Plan:
        exact_plan = next(remaining_plans)
        choices = iter(exact_plan.choices)
        build_plan(plan := Plan(device, lambda task, device: _replay_choice(task, device, next(choices))))
        if list(_describe_launches(plan)) != list(_describe_launches(exact_plan)):
            raise RuntimeError("the symbolic plan differs from the exact plan")
        return plan

    with use_symbolic_views():
        request = make_request(replace_sizes(layouts, symbolic_sizes))
        plan = runner.make_plans(request, device, replay_plan)[-1]
        bind_launcher = launcher.generate_binder(plan.launches, plan.device, request.inputs, request.outputs, trace)
    can_retry = runner.can_reduce_workspace(request, plan)
    uses_cublas = not all(launch.is_triton for launch in plan.launches)  # it cannot initialize during graph capture

    def bind(sizes: Sizes) -> Runner | None:
        if (run := bind_launcher(*sizes)) is None or (uses_cublas and device.is_capturing):
            return None
        if can_retry:
            run = runner.retry_on_out_of_memory(run, lambda: make_request(replace_sizes(layouts, sizes)), device)
        return run if wrap_runner is None else wrap_runner(run, sizes)

    return bind


def _replay_choice(task: Task, device: DeviceProperties, choice: Choice) -> Choice:
    """Return `choice` for a symbolic task. The checks add the guards under which a stored choice would apply."""
    is_same_task = task.get_tuning_key() == choice.task.get_tuning_key()
    candidates = (config for config in task.get_candidates(device) if type(config) is type(choice.config))
    if not (is_same_task and choice.config in candidates and task.fits_workspace(device, choice.config)):
        raise RuntimeError(f"{choice.config} is not a candidate for {task.get_tuning_key()}")
    return choice._replace(task=task)


def _describe_launches(plan: Plan) -> Iterator[Any]:
    """Yield values that are equal for a symbolic plan, at its hints, and the exact plan."""
    storage_indices: dict[Any, int] = {}

    def describe_value(value: Any) -> Any:
        if isinstance(value, tuple):
            return [describe_value(item) for item in value]
        if isinstance(value, TmaDescriptor):
            return describe_value((value.view, value.block))
        if is_view(value):
            storage, shape = value.untyped_storage(), list(map(get_hint, value.shape))
            strides = [get_hint(stride) for size, stride in zip(shape, value.stride(), strict=True) if size > 1]
            index = storage_indices.setdefault(storage, len(storage_indices))
            return index, get_hint(storage.nbytes()), get_hint(value.storage_offset()), value.dtype, shape, strides
        return type(get_hint(value)), get_hint(value)

    for launch in plan.launches:
        yield launch.kernel.fn, launch.options, describe_value((launch.grid, launch.arguments))

"""`tw.explain`: reports each launch and fallback of a call, with configurations, resources and times."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from tileweld.dispatch import records
from tileweld.hardware.occupancy import compute_occupancy
from tileweld.planning.plan import Choice, Launch, Plan
from tileweld.planning.task import serialize_config


@dataclass
class KernelReport:
    """One launch. The optional fields are None in the interpreter, where nothing is compiled or timed."""

    name: str
    config: dict[str, Any]
    source: str  # of `config`: "cache", "table", "sweep", "cost model", or "fixed" for a kernel that is not tuned
    programs: int
    registers: int | None = None
    spilled_bytes: int | None = None
    shared: int | None = None
    occupancy: float | None = None
    limited_by: str | None = None
    microseconds: float | None = None
    bound: str | None = None
    roofline_share: float | None = None

    def __str__(self) -> str:
        heading = f"  {self.name}, {self.programs} program{'' if self.programs == 1 else 's'}"
        if self.config:
            config = " ".join(f"{name}={value}" for name, value in self.config.items())
            heading += f": {config} (from {self.source})"
        if self.microseconds is None:
            return f"{heading}, interpreted"
        timing = f"{self.microseconds:.1f} µs, {self.bound}-bound, {self.roofline_share:.0%} of the roofline"
        if self.registers is None:
            return f"  {self.name}, executed by PyTorch (from {self.source})\n    {timing}"
        return (
            f"{heading}\n    {timing}; {self.registers} registers, {self.shared} B shared,"
            f" {self.spilled_bytes} B spilled; occupancy {self.occupancy:.0%}, limited by {self.limited_by}"
        )


@dataclass
class CallReport:
    """All calls of one operator that share a plan, or that fell back to PyTorch for the reason `fallback`."""

    name: str
    count: int
    fallback: str | None = None
    flops: float = 0
    min_bytes: float = 0
    plans: list[str] = field(default_factory=list)  # the selected fusion strategies
    kernels: list[KernelReport] = field(default_factory=list)

    def __str__(self) -> str:
        name = self.name if self.count == 1 else f"{self.name}, {self.count} calls"
        if self.fallback is not None:
            return f"{name}: fallback to PyTorch, because {self.fallback}"
        heading = f"{name}: {self.flops / 1e9:.3g} GFLOP in GEMMs, at least {self.min_bytes / 1e6:.3g} MB"
        return "\n".join([heading, *(f"  plan: {plan}" for plan in self.plans), *map(str, self.kernels)])


@dataclass
class Explanation:
    calls: list[CallReport]

    def as_data(self) -> list[dict[str, Any]]:
        return [asdict(call) for call in self.calls]

    def __repr__(self) -> str:
        return "\n".join(map(str, self.calls)) or "No Tileweld operator ran."


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Call `function` once and report each kernel and fallback. Kernels are then timed on scratch tensors."""
    with records.record_calls() as calls:
        function(*args, **kwargs)
    keys = [call if isinstance(call, records.FallbackCall) else id(call) for call in calls]
    counts, unique_calls = Counter(keys), dict(zip(keys, calls, strict=True))
    return Explanation([_make_call_report(call, counts[key]) for key, call in unique_calls.items()])


def _make_call_report(call: records.KernelCall | records.FallbackCall, count: int) -> CallReport:
    if isinstance(call, records.FallbackCall):
        return CallReport(call.name, count, call.reason)
    plan = call.plan
    kernels = list(map(make_kernel_report, plan.launches))
    if not plan.device.interpreted:
        _measure_kernels(plan, kernels)
    flops = sum(step.task.get_flops() for step in plan.steps)
    strategies = [f"{choice.config.plan} (from {choice.source})" for choice in plan.choices if choice.task.is_composite]
    return CallReport(call.name, count, None, flops, call.min_bytes, strategies, kernels)


def make_kernel_report(launch: Launch) -> KernelReport:
    choice = _get_applied_choice(launch)
    config, source = (serialize_config(choice.config), choice.source) if choice else ({}, "fixed")
    return KernelReport(launch.kernel.fn.__name__, config, source, math.prod(launch.grid))


def _get_applied_choice(launch: Launch) -> Choice | None:
    """Return the choice that configures `launch`, or None for an auxiliary launch such as a final reduction."""
    choice = launch.choice
    if choice is None or choice.task.is_composite:
        return None
    definition = f"def {launch.kernel.fn.__name__}("
    is_tuned_kernel = any(
        definition in kernel if isinstance(kernel, str) else kernel is launch.kernel
        for kernel in choice.task.get_kernels()
    )
    return choice if is_tuned_kernel or not launch.is_triton else None


def _measure_kernels(plan: Plan, reports: list[KernelReport]) -> None:
    # These modules import Triton, which `import tileweld` must not.
    from tileweld.autotune.scratch import Scratch
    from tileweld.autotune.timing import time_sequences
    from tileweld.profiling.roofline import compute_roofline_time
    from tileweld.runtime import compiler

    views = [view for choice in plan.choices for view in choice.task.get_views().values()]
    views += [view for launch in plan.launches for view in launch.get_views()]
    with torch.cuda.device(plan.device.index), torch.no_grad():
        scratch = Scratch(views, plan.device)
        for step in plan.steps:
            step.task.initialize_scratch(scratch.get_tensor)
        (times,) = time_sequences([[scratch.make_runner([launch]) for launch in plan.launches]], plan.device)
    for launch, report, microseconds in zip(plan.launches, reports, times, strict=True):
        if launch.is_triton:
            usage = compiler.get_resource_usage(compiler.compile_launch(launch, plan.device))
            occupancy = compute_occupancy(plan.device, usage.registers, usage.warps, usage.shared)
            report.registers, report.spilled_bytes, report.shared = usage.registers, usage.spilled_bytes, usage.shared
            report.occupancy, report.limited_by = occupancy.occupancy, occupancy.limited_by
        min_microseconds, report.bound = compute_roofline_time(plan.device, *_get_launch_work(launch, plan))
        report.microseconds, report.roofline_share = microseconds, min_microseconds / microseconds


def _get_launch_work(launch: Launch, plan: Plan) -> tuple[float, float, torch.dtype]:
    """Return (FLOPs, bytes, compute dtype). A task's work is attributed to its tuned launch with the most bytes."""
    if choice := _get_applied_choice(launch):
        task_launches = (other for other in plan.launches if _get_applied_choice(other) is choice)
        if launch is max(task_launches, key=Launch.get_accessed_bytes):
            return choice.task.get_flops(), choice.task.get_min_bytes(), choice.task.get_compute_dtype()
    return 0, launch.get_accessed_bytes(), torch.float32

"""Compiles, validates and times the configurations of a task, on scratch tensors."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from torch import Tensor

from tileweld.autotune.scratch import Scratch, get_calls_per_sample
from tileweld.autotune.timing import time_sequences
from tileweld.hardware.occupancy import Occupancy, compute_occupancy
from tileweld.hardware.properties import DeviceProperties
from tileweld.planning.plan import Launch, Plan, collect_storages
from tileweld.planning.task import Config, Task, serialize_config
from tileweld.runtime.compiler import ResourceUsage, compile_in_parallel, get_resource_usage

_API_ERRORS = (ImportError, AttributeError, TypeError, KeyError)  # what an incompatible Triton version raises
_MIN_POWER_CAPPED_FLOPS = 5e10  # a GEMM of this size runs long enough for the power cap to throttle it
_MAX_RETIMED_RATIO = 1.1  # to the fastest trial
_SENTINEL = 111  # fills outputs; far from any result, so that an unwritten element is detected
_L2_TOLERANCE, _MAX_NORM_TOLERANCE = 0.01, 0.03  # relative; a few 16-bit roundings


@dataclass
class Trial:
    """One configuration's outcome. Resources and occupancy are those of its kernel with the most shared memory."""

    config: Config
    estimate: float
    launches: list[Launch] = field(repr=False)
    microseconds: float | None = None
    resources: ResourceUsage | None = None
    occupancy: Occupancy | None = None
    error: str | None = None  # why it was rejected
    has_failed: bool = False  # it raised or its output was wrong; exceeding a resource limit is not a failure

    def reject(self, task: Task, exception: BaseException) -> None:
        """Record `exception`. Raise it instead if it is the failure of a portable configuration."""
        self.has_failed = not isinstance(exception, triton.OutOfResources)
        if self.has_failed and task.is_portable(self.config):
            raise exception
        self.error = f"{type(exception).__name__}: {str(exception).strip()[-300:]}"

    def to_record(self) -> dict[str, Any]:
        return {
            "config": serialize_config(self.config),
            "launches": len(self.launches),
            "estimate": self.estimate,
            "microseconds": self.microseconds,
            "error": self.error,
            **(self.occupancy._asdict() if self.occupancy else {}),
            **(self.resources._asdict() if self.resources else {}),
        }


def filter_valid_trials(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.error is None]


def compile_trials(
    task: Task, device: DeviceProperties, configs: Sequence[Config], make_plan: Callable[[Config], Plan]
) -> list[Trial]:
    """Return a trial per configuration, with all their kernels compiled in parallel."""
    trials = [Trial(config, task.estimate_time(device, config), []) for config in configs]
    for trial in trials:
        try:
            trial.launches = make_plan(trial.config).launches
        except _API_ERRORS as exception:
            trial.reject(task, exception)
    launches = [launch for trial in trials for launch in trial.launches if launch.is_triton]
    all_futures = iter(compile_in_parallel(launches, device))
    for trial in trials:
        futures = [next(all_futures) for launch in trial.launches if launch.is_triton]
        for future in futures:
            if failure := future.exception():
                trial.reject(task, failure)
        if futures and trial.error is None and device.index is not None:
            usages = (get_resource_usage(future.result()) for future in futures)
            usage = trial.resources = max(usages, key=lambda usage: usage.shared)
            trial.occupancy = compute_occupancy(device, usage.registers, usage.warps, usage.shared)
    return trials


def measure_trials(task: Task, device: DeviceProperties, trials: Sequence[Trial], timed: bool = True) -> None:
    """Compare each compiled trial's outputs with the first portable one's. If `timed`, time those that match."""
    with torch.cuda.device(device.index), torch.no_grad():
        scratch = Scratch(task.get_views().values(), device)
        task.initialize_scratch(scratch.get_tensor)
        runners = {}
        for trial in filter_valid_trials(trials):
            try:
                runners[id(trial)] = scratch.make_runner(trial.launches)
                runners[id(trial)]()
            except _API_ERRORS as exception:
                trial.reject(task, exception)
        _validate_trials(task, scratch, filter_valid_trials(trials), runners)
        if timed:
            trials, call_count = filter_valid_trials(trials), get_calls_per_sample(task)
            sequences = [
                [step] for step in scratch.repeat_runners([runners[id(trial)] for trial in trials], call_count)
            ]
            times = [time for (time,) in time_sequences(sequences, device, calls_per_step=call_count)]
            for trial, time in zip(trials, _retime_at_power_cap(task, device, sequences, times), strict=True):
                trial.microseconds = time / call_count


def _validate_trials(task: Task, scratch: Scratch, trials: list[Trial], runners: dict[int, Any]) -> None:
    """Reject trials whose outputs differ from the baseline's. `runners` is keyed by the `id` of a trial."""
    portable_trials = [trial for trial in trials if task.is_portable(trial.config)]
    baseline, input_storages = portable_trials[0], collect_storages(task.get_inputs())
    outputs = [scratch.get_tensor(view) for view in task.get_outputs()]
    in_place_flags = [view.untyped_storage() in input_storages for view in task.get_outputs()]
    compute_outputs = functools.partial(_compute_outputs, outputs, in_place_flags)
    expected = [output.clone() for output in compute_outputs(runners[id(baseline)])]
    matches = torch.stack([outputs_match(compute_outputs(runners[id(trial)]), expected) for trial in trials]).tolist()
    for trial, is_match in zip(trials, matches, strict=True):
        if not is_match:
            trial.error, trial.has_failed = f"its output differs from that of {baseline.config}", True
    failure_count = sum(trial.has_failed for trial in portable_trials)
    if 2 * failure_count >= len(portable_trials):
        raise RuntimeError(
            f"Autotuning {task.get_tuning_key()} failed: {failure_count} of {len(portable_trials)} portable"
            f" configurations differ from the baseline {baseline.config} by more than {_L2_TOLERANCE:.0%} in L2 norm"
            f" or {_MAX_NORM_TOLERANCE:.0%} in maximum norm"
        )


@functools.cache
def preload_validation_kernels(device: DeviceProperties) -> None:
    """CUDA loads PyTorch's kernels on first use, which takes half as long as compiling a Triton kernel."""
    sample = torch.empty(8, dtype=torch.bfloat16, device=device.torch_device)
    outputs_match(_compute_outputs([sample], [True], sample.view(torch.int32).max), [sample.clone()])


def _retime_at_power_cap(task: Task, device: DeviceProperties, sequences: list[Any], times: list[float]) -> list[float]:
    """Time a large GEMM's fastest trials again under sustained load. Scale the others so that they stay slower."""
    indices = [index for index, time in enumerate(times) if time < _MAX_RETIMED_RATIO * min(times)]
    if task.get_flops() < _MIN_POWER_CAPPED_FLOPS or len(indices) == 1:
        return times
    results = time_sequences([sequences[index] for index in indices], device, sustained=True)
    sustained_times = {index: time for index, (time,) in zip(indices, results, strict=True)}
    slowdown = max(time / times[index] for index, time in sustained_times.items())
    return [sustained_times.get(index, time * slowdown) for index, time in enumerate(times)]


def _compute_outputs(outputs: list[Tensor], in_place_flags: list[bool], run: Callable[[], object]) -> list[Tensor]:
    """Reset `outputs`, call `run`, and return them with non-finite values replaced by zero."""
    generator = torch.Generator(outputs[0].device).manual_seed(0)
    for output, is_in_place in zip(outputs, in_place_flags, strict=True):
        if is_in_place and output.is_floating_point():
            output.normal_(generator=generator)
        else:
            output.fill_(_SENTINEL)
    run()
    return [output.nan_to_num_(0, 0, 0) if output.is_floating_point() else output for output in outputs]


def outputs_match(actual_outputs: list[Tensor], expected_outputs: list[Tensor]) -> Any:
    """Return a boolean tensor, without synchronizing. Overwrites `actual_outputs`."""
    checks = []
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        if not actual.is_floating_point():
            checks.append((actual == expected).all())
            continue
        actual -= expected
        small_tensor_factor = 1 + 64 / expected.numel()  # the norm of a few values can be small by chance
        for order, tolerance in ((2, _L2_TOLERANCE), (torch.inf, _MAX_NORM_TOLERANCE)):
            error, norm = (
                torch.linalg.vector_norm(tensor, order, dtype=torch.float32) for tensor in (actual, expected)
            )
            checks.append(error <= tolerance * norm * small_tensor_factor + 1e-6)
    return torch.stack(checks).all()

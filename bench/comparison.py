"""Warm-up and correctness checks of a case's implementations. A baseline that fails is dropped from that case."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from bench import timing, workers
from bench.targets import BASELINES, Result, Targets
from tileweld.autotune import scratch, sweep
from tileweld.dispatch import records
from tileweld.planning import plan_cache
from tileweld.planning.layouts import get_distinct_bytes

type GetTolerance = Callable[[str, Tensor], float]  # from an implementation's name and the expected value
_REQUIRED_IMPLEMENTATIONS = ("tileweld", "eager")


class Options(NamedTuple):
    baselines: tuple[str, ...] = BASELINES
    compile_timeout: float = 170  # seconds, for each baseline
    device: str = "cuda"
    profile: bool = False


class Comparison:
    """The implementations of one case. Each is in `names`, `skipped` (deselected or not installed) or `errors`."""

    def __init__(self, names: Iterable[str], options: Options) -> None:
        names, self.options = list(names), options
        enabled = (*_REQUIRED_IMPLEMENTATIONS, *options.baselines)
        self.skipped = [name for name in names if name in BASELINES and name not in enabled]
        self.names = [name for name in names if name not in self.skipped]
        self.errors: dict[str, str] = {}

    def map_implementations(self, function: Callable[[str], Any], timeout: float = 0) -> dict[str, Any]:
        """Return `function(name)` by name. An optional baseline that raises or exceeds `timeout` is dropped."""
        values = {}
        for name in list(self.names):
            is_required = name in _REQUIRED_IMPLEMENTATIONS
            try:
                with workers.set_timeout(0 if is_required else timeout):
                    values[name] = function(name)
            except (Exception, workers.CompileTimeout) as error:
                if is_required:
                    raise
                self.names.remove(name)
                if isinstance(error, ModuleNotFoundError):
                    self.skipped.append(name)
                else:
                    self.errors[name] = workers.format_error(error)
        return values

    def warm_up(self, run_implementation: Callable[[str], Any]) -> None:
        """Other processes share the GPU during warm-up, so the autotuner compiles its candidates but times none."""
        with (
            mock.patch.object(scratch, "can_benchmark", return_value=True),
            mock.patch.object(sweep, "measure_trials", side_effect=torch.OutOfMemoryError),
        ):
            self.map_implementations(run_implementation, self.options.compile_timeout)
        plan_cache.clear_plan_caches()

    def check_outputs(
        self, compute_outputs: Callable[[str], Sequence[Tensor]], get_tolerance: GetTolerance
    ) -> dict[str, float]:
        """Return each implementation's largest error in L2 norm, relative to eager's output."""
        expected_outputs = compute_outputs("eager" if "eager" in self.names else "tileweld")

        def check_output(name: str, actual: Tensor, expected: Tensor) -> float:
            error = (_compute_norm(actual - expected) / _compute_norm(expected).clamp(min=1e-30)).item()
            if not error < (tolerance := get_tolerance(name, expected)):
                output = f"{name}'s output of shape {list(actual.shape)}"
                raise ArithmeticError(f"{output} has relative error {error:.3g}; the tolerance is {tolerance:g}")
            return round(error, 5)

        def get_max_error(name: str) -> float:
            if name == "eager":
                return 0.0
            return max(check_output(name, *pair) for pair in zip(compute_outputs(name), expected_outputs, strict=True))

        return self.map_implementations(get_max_error)

    def measure_peak_memory(self, get_run: Callable[[str], timing.Run]) -> dict[str, float]:
        return self.map_implementations(lambda name: round(timing.measure_extra_peak_mib(get_run(name)), 1))

    def make_result_fields(self, times: dict[str, float], peaks: dict[str, float]) -> Result:
        return {
            "microseconds": {name: round(time, 2) for name, time in times.items()},
            "extra_peak_mib": {name: peaks[name] for name in times if name in peaks},
            "errors": self.errors,
            "skipped": self.skipped,
        }


def _compute_norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))


def make_empty_result(case_name: str, pass_name: str, targets: Targets | None, **metadata: Any) -> Result:
    measurements = {"microseconds": {}, "extra_peak_mib": {}, "executed_by": "tileweld", "errors": {}}
    return {"case": case_name, "pass": pass_name, **metadata, "targets": targets, **measurements}


def _count_accessed_bytes(launch: Any) -> int:
    """A tensor that is passed both as a pointer and as a TMA descriptor counts once."""
    views = {(view.untyped_storage(), view.storage_offset()): view for view in launch.get_views()}
    return sum(map(get_distinct_bytes, views.values()))


@contextlib.contextmanager
def record_launches() -> Iterator[Result]:
    """Yield a dictionary that, on exit, has the result fields that describe Tileweld's calls in the context."""
    fields: Result = {}
    with records.record_calls() as calls:
        yield fields
    kernel_calls = [call for call in calls if isinstance(call, records.KernelCall)]
    fallback_calls = [call for call in calls if isinstance(call, records.FallbackCall)]
    launches = [launch for call in kernel_calls for launch in call.plan.launches]
    triton_count = sum(launch.is_triton for launch in launches)
    torch_count = len(launches) - triton_count + len(fallback_calls)
    choices = (f"{choice.config} from {choice.source}" for call in kernel_calls for choice in call.plan.choices)
    fields["executed_by"] = "PyTorch" if not triton_count else "partly PyTorch" if torch_count else "tileweld"
    fields["launches"] = {"tileweld": triton_count, "PyTorch": torch_count}
    fields["fallbacks"] = sorted({": ".join(call) for call in fallback_calls})
    fields["min_bytes"] = sum(call.min_bytes for call in kernel_calls)
    fields["moved_bytes"] = sum(map(_count_accessed_bytes, launches))
    fields["choices"] = list(dict.fromkeys(choices))

"""Compiles, checks and times the implementations of a model's case."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bench import compat, profiling, timing
from bench.comparison import Comparison, Options, make_empty_result, record_launches
from bench.models.workload import CUDA_GRAPH, GENERATE, ModelWorkload, Step, count_step_bytes
from bench.targets import PER_LAYER, Result
from bench.workers import ReserveMemory

_ROUND_COUNT, _SAMPLE_US = 5, 100_000
_SHALLOW_MEMORY_FRACTIONS = {"eager": 1 / 2, "Liger": 1 / 4, "tileweld": 1 / 6}  # of `ModelWorkload.eager_peak_gib`


def get_tolerance(name: str, expected: Tensor) -> float:
    """Rounding to bfloat16 in every layer changes a deep model's outputs and gradients by several percent."""
    return 0.15 if expected.ndim else 0.01


@contextlib.contextmanager
def _make_reserving_backend(reserve_memory: ReserveMemory, gib: float) -> Iterator[Callable[..., Any]]:
    """Yield Inductor as a backend that, inside the context, reserves `gib` to run a graph and nothing to compile it."""

    def compile_graph(graph: Any, inputs: Any) -> Any:
        if is_active:
            reserve_memory(0)
        compiled = compat.compile_with_inductor(graph, inputs)
        if is_active:
            reserve_memory(gib)
        return compiled

    is_active = True
    try:
        yield compile_graph
    finally:
        is_active = False


class ModelJob:
    def __init__(self, workload: ModelWorkload, options: Options) -> None:
        self.workload, self.options = workload, options
        # Tileweld warms up last: by then, jobs without torch.compile have put many of its kernels in Triton's cache.
        self.comparison = Comparison((*workload.baselines, "tileweld"), options)
        self.steps: dict[str, Step] = {}

    def make_empty_results(self) -> list[Result]:
        workload = self.workload
        metadata: Result = {"model": workload.architecture.name, "headline": workload.headline}
        if workload.pass_name == GENERATE:
            metadata["new_tokens"] = workload.batch_size * workload.length
        return [make_empty_result(workload.name, workload.pass_name, workload.targets, **metadata)]

    def warm_up(self, reserve_memory: ReserveMemory) -> None:
        """Kernels are compiled on a shallow model where possible, so that many jobs fit in GPU memory at once."""
        workload, device = self.workload, self.options.device
        shallow_model, full_model = workload.build_model(device, shallow=True), workload.build_model(device)

        def warm_up_implementation(name: str) -> None:
            if name in _SHALLOW_MEMORY_FRACTIONS:
                reserve_memory(workload.eager_peak_gib * _SHALLOW_MEMORY_FRACTIONS[name])
                self.run_warm_up_steps(name, replace(workload, variant="").make_step(name, shallow_model))
            reserve_memory(0)
            # A decoder's layers all share their graphs with the shallow model's. Swin's shifted blocks do not.
            use_shallow = name == PER_LAYER and workload.architecture.kind == "decoder"
            gib = workload.eager_peak_gib * (0.4 if use_shallow else 0.75)
            with _make_reserving_backend(reserve_memory, gib) as backend:
                step = self.steps[name] = workload.make_step(name, full_model, backend)
                if workload.is_compiled(name):
                    warm_up_step = workload.make_step(name, shallow_model, backend) if use_shallow else step
                    self.run_warm_up_steps(name, warm_up_step)

        self.comparison.warm_up(warm_up_implementation)

    def run_warm_up_steps(self, name: str, step: Step) -> None:
        step()

    def make_timed_run(self, name: str) -> timing.Run:
        needs_capture = self.workload.variant == CUDA_GRAPH and name != "compile"
        return timing.capture_graph(self.steps[name]) if needs_capture else self.steps[name]

    def measure_times(self, runs: dict[str, timing.Run]) -> dict[str, float]:
        return timing.measure_interleaved(runs, use_wall_time=True, round_count=_ROUND_COUNT, sample_us=_SAMPLE_US)

    def measure(self) -> list[Result]:
        steps, workload = self.steps, self.workload
        with record_launches() as launch_fields:  # this call autotunes
            steps["tileweld"]()
        errors = self.comparison.check_outputs(lambda name: workload.compute_outputs(steps[name]), get_tolerance)
        peaks = self.comparison.measure_peak_memory(steps.__getitem__)
        runs = self.comparison.map_implementations(self.make_timed_run)
        gc.collect()
        times = self.measure_times(runs)
        result = self.make_empty_results()[0] | self.comparison.make_result_fields(times, peaks)
        result["relative_errors"] = errors
        if "peak bandwidth" in workload.targets:
            step_bytes = count_step_bytes(workload.build_model("meta"))
            result |= {"min_bytes": workload.length * step_bytes, **timing.measure_peak_rates(torch.bfloat16)}
        result |= {name: launch_fields[name] for name in ("executed_by", "launches", "fallbacks")}
        if self.options.profile:
            result["profile"] = profiling.profile_run(runs["tileweld"], times["tileweld"], self.options.device)
        return [result]

"""Warms up, checks and times the implementations of one pass of an operator's case."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from bench import profiling, timing
from bench.case import BenchCase
from bench.comparison import Comparison, Options, make_empty_result, record_launches
from bench.counting import CostCounter
from bench.targets import Result
from bench.workers import ReserveMemory
from tileweld.dispatch.operator import as_tuple

_LOSS_SCALE = 1024  # float16 gradients underflow without loss scaling


def _get_tolerance(name: str, expected: Tensor) -> float:
    """CCE drops small gradients by design. The test suite holds Tileweld's kernels to much tighter bounds."""
    return 0.1 if name == "CCE" else 0.02


def make_operator_jobs(cases: Iterable[BenchCase], options: Options, **timing_options: Any) -> list["OperatorJob"]:
    jobs = (OperatorJob(case, training, options, **timing_options) for case in cases for training in (False, True))
    return [job for job in jobs if job.targets is not None]


class OperatorJob:
    def __init__(self, case: BenchCase, training: bool, options: Options, **timing_options: Any) -> None:
        """`timing_options` are `round_count` and `sample_us` of `timing.measure_interleaved`."""
        self.case, self.training, self.options, self.timing_options = case, training, options, timing_options
        self.targets = case.training_targets if training else case.forward_targets

    def make_empty_results(self) -> list[Result]:
        case, pass_name = self.case, "forward+backward" if self.training else "forward"
        metadata = {"operator": case.operator, "sizes": case.sizes, "dtype": case.dtype_name, "layout": case.layout}
        metadata |= {"module": case.as_module, "group": case.group}
        return [
            make_empty_result(case.get_name(timer), pass_name, self.targets, **metadata, timer=timer)
            for timer in case.timers
        ]

    def warm_up(self, reserve_memory: ReserveMemory) -> None:
        self.implementations = self.case.make_implementations()
        self.comparison = Comparison(self.implementations, self.options)
        with torch.set_grad_enabled(self.training):
            tensors = self._make_tensors("meta")
            eager_cost = CostCounter(self._make_step("eager", tensors))
            self.flops = eager_cost.flops
            intermediate_bytes = eager_cost.bytes_written / 2 if self.case.has_baselines else 0
            reserve_memory((4 * sum(tensor.nbytes for tensor in tensors) + intermediate_bytes) / 2**30)
            self.comparison.warm_up(lambda name: self._make_step(name, self._make_tensors())())

    def measure(self) -> list[Result]:
        fields = {**timing.measure_peak_rates(self.case.dtype), "flops": self.flops}
        with torch.set_grad_enabled(self.training):
            input_sets = timing.make_input_sets(self._make_tensors)
            with record_launches() as launch_fields:  # this call autotunes
                self._make_step("tileweld", input_sets[0])()
            self.comparison.check_outputs(self._compute_outputs, _get_tolerance)
            if self.case.has_baselines:
                eager_cost = CostCounter(self._make_step("eager", input_sets[0]))
                fields["eager_bytes"] = eager_cost.bytes_read + eager_cost.bytes_written

            def make_steps(name: str) -> list[timing.Run]:
                # Liger overwrites its inputs, so it cannot share them.
                return [self._make_step(name, self._make_tensors() if name == "Liger" else one) for one in input_sets]

            steps = self.comparison.map_implementations(make_steps)
            peaks = self.comparison.measure_peak_memory(lambda name: steps[name][0])
            results = [
                result | fields | launch_fields | self._measure_times(steps, peaks, result["timer"])
                for result in self.make_empty_results()
            ]
            if self.options.profile:
                for result in results:
                    wall_us = result["microseconds"]["tileweld"] if result["timer"] == "wall" else None
                    result["profile"] = profiling.profile_run(steps["tileweld"][0], wall_us, self.options.device)
            return results

    @functools.cached_property
    def _meta_outputs(self) -> tuple[Tensor, ...]:
        """Templates for the output gradients, so empty unless training."""
        return as_tuple(self.case.eager(*self.case.make_inputs("meta", False))) if self.training else ()

    def _make_tensors(self, device: str | None = None) -> list[Tensor]:
        """Return the inputs, followed by a gradient for each output."""
        device, loss_scale = device or self.options.device, _LOSS_SCALE if self.case.dtype == torch.float16 else 1
        grad_outputs = [torch.empty_like(output, device=device) for output in self._meta_outputs]
        grad_outputs = [grad.normal_() if grad.ndim else grad.fill_(loss_scale) for grad in grad_outputs]
        return [*self.case.make_inputs(device, self.training), *grad_outputs]

    def _make_step(self, name: str, tensors: list[Tensor]) -> timing.Run:
        """Return a call that returns the outputs, followed in training by the input gradients."""
        function, input_count = self.implementations.get(name, self.case.eager), len(tensors) - len(self._meta_outputs)
        inputs, grad_outputs = tensors[:input_count], tensors[input_count:]
        if hasattr(function, "pack_inputs"):
            inputs = function.pack_inputs(*inputs)
        run_forward = self.case.bind_inputs(name, function, inputs)
        leaves = [tensor for tensor in inputs if tensor.requires_grad]

        def run_forward_backward() -> tuple[Tensor, ...]:
            outputs = as_tuple(run_forward())
            return *outputs, *torch.autograd.grad(outputs, leaves, grad_outputs)

        return run_forward_backward if self.training else run_forward

    def _compute_outputs(self, name: str) -> list[Tensor]:
        torch.manual_seed(0)  # equal inputs in new tensors, since Liger overwrites them
        outputs = [output.detach() for output in as_tuple(self._make_step(name, self._make_tensors())())]
        if self.training and hasattr(self.implementations[name], "unpack_grads"):
            return [outputs[0], *self.implementations[name].unpack_grads(*outputs[1:])]
        return outputs

    def _measure_times(self, steps: dict[str, list[timing.Run]], peaks: dict[str, float], timer: str) -> Result:
        uncaptured, call_counts = [], {}

        def make_timed_run(name: str) -> timing.Run:
            if timer == "device" and timing.has_host_sync(steps[name][0]):
                uncaptured.append(name)
            use_graph = timer == "device" and name not in uncaptured
            calls = steps[name] if use_graph else timing.truncate_to_sample(steps[name])
            call_counts[name] = len(calls)
            run = timing.chain_calls(calls)
            return timing.capture_graph(run) if use_graph else run

        runs = self.comparison.map_implementations(make_timed_run)
        total_times = timing.measure_interleaved(runs, timer == "wall", **self.timing_options)
        times = {name: total / call_counts[name] for name, total in total_times.items()}
        return self.comparison.make_result_fields(times, peaks) | {"uncaptured": uncaptured}

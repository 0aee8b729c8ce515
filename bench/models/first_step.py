"""Times the first step, from `patch` or `torch.compile` to the end of backward, in new processes with empty caches."""

import multiprocessing
import os
import tempfile
import time
from multiprocessing.connection import Connection
from unittest import mock

import torch

from bench.models.measure import ModelJob, get_tolerance
from bench.models.workload import ModelWorkload
from bench.targets import Result
from bench.workers import ReserveMemory, stop_processes

_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TILEWELD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def _run_first_step(workload: ModelWorkload, name: str, device: str, pipe: Connection) -> None:
    model = workload.build_model(device)
    pipe.send("built")
    pipe.recv()
    start_time = time.perf_counter()
    loss = workload.make_step(name, model)()[0].item()  # `item` also waits for backward
    pipe.send((time.perf_counter() - start_time, loss))


class FirstStepJob(ModelJob):
    def warm_up(self, reserve_memory: ReserveMemory) -> None:
        """Imports and model construction are not timed, so they overlap with the compilation of other jobs."""
        context = multiprocessing.get_context("spawn")
        self.cache_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.processes, self.pipes = {}, {}
        for name in self.comparison.names:
            self.pipes[name], child_pipe = context.Pipe()
            self.processes[name] = context.Process(
                target=_run_first_step, args=(self.workload, name, self.options.device, child_pipe)
            )
            cache_paths = {variable: f"{self.cache_directory.name}/{name}/{variable}" for variable in _CACHE_VARIABLES}
            with mock.patch.dict(os.environ, cache_paths):
                os.environ.pop("TORCHINDUCTOR_COMPILE_THREADS", None)  # it runs alone, so it may use every core
                self.processes[name].start()
            child_pipe.close()
        self.comparison.map_implementations(lambda name: self.pipes[name].recv())

    def measure(self) -> list[Result]:
        def measure_seconds_and_loss(name: str) -> tuple[float, float]:
            try:
                self.pipes[name].send("start")
                return self.pipes[name].recv()
            finally:
                stop_processes([self.processes[name]])

        with self.cache_directory:
            replies = self.comparison.map_implementations(measure_seconds_and_loss, self.options.compile_timeout)
        self.comparison.check_outputs(lambda name: [torch.tensor(replies[name][1])], get_tolerance)
        times = {name: 1e6 * replies[name][0] for name in self.comparison.names}
        return [self.make_empty_results()[0] | self.comparison.make_result_fields(times, {})]

"""Fixtures that replace the GPU's timers, CUDA graphs and memory counters."""

import multiprocessing
import pickle
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from bench import report, timing, workers
from tests.bench.helpers import OPTIONS, run_job


@pytest.fixture
def no_gpu(monkeypatch):
    """Mock the GPU. Jobs run in this process, each run is called once, and Tileweld is 2× faster."""

    def measure_interleaved(runs, *_, **__):
        return {name: (run(), 1.0 if name == "tileweld" else 2.0)[1] for name, run in runs.items()}

    def run_jobs(make_jobs, *_, **__):
        for job in make_jobs():
            yield from run_job(job)

    monkeypatch.setattr(timing, "measure_interleaved", measure_interleaved)
    monkeypatch.setattr(timing, "truncate_to_sample", lambda calls: calls)
    monkeypatch.setattr(timing, "capture_graph", lambda run: run)
    monkeypatch.setattr(timing, "has_host_sync", lambda run: False)
    monkeypatch.setattr(timing, "make_input_sets", lambda make: [make()])
    monkeypatch.setattr(timing, "measure_extra_peak_mib", lambda run: 3.0)
    monkeypatch.setattr(timing, "measure_peak_rates", lambda dtype: {"peak_gb_s": 1000, "peak_tflop_s": 100})
    monkeypatch.setattr(workers, "run_jobs", run_jobs)


@pytest.fixture
def run_command(no_gpu, monkeypatch, tmp_path):
    """Return a function that runs a command's `main`, and returns the results and the Markdown that it wrote."""

    def run_main(main, *arguments):
        monkeypatch.setattr(sys, "argv", ["bench", *arguments, "--out", str(tmp_path / "out")])
        assert main() == 0
        return report.read_json(tmp_path / "out.json").results, (tmp_path / "out.md").read_text(encoding="utf-8")

    monkeypatch.setattr("bench.command.parse_arguments", lambda parser: parser.parse_args())
    monkeypatch.setattr("bench.command.get_options", lambda arguments: OPTIONS._replace(profile=arguments.profile))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "No GPU")
    return run_main


@pytest.fixture
def forked_processes(monkeypatch):
    """A spawned process takes seconds to import PyTorch. Its arguments must still be picklable."""
    context = multiprocessing.get_context("fork")

    def create_process(target, args):
        pickle.dumps((target, args[:-1]))  # the last is a pipe
        return context.Process(target=target, args=args)

    monkeypatch.setattr(
        multiprocessing, "get_context", lambda _: SimpleNamespace(Pipe=context.Pipe, Process=create_process)
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        yield

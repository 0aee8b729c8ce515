"""Measures the autotuner's quality and cost against their targets: `python -m bench.tuner`. See docs/benchmarks.md."""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl

import tileweld as tw
from bench import command, report
from bench.trials import use_empty_tuning_cache
from tileweld.autotune import cache, search
from tileweld.autotune.scratch import Scratch
from tileweld.cli import workloads
from tileweld.dispatch import records
from tileweld.hardware.properties import get_device_properties
from tileweld.planning.plan import Choice, Plan

# The cost model was fitted on none of these shapes.
HELD_OUT_WORKLOADS = """
bias_gelu 6000x1536 300x11008  gelu 50000x640  softmax 12000x1500 700x20000 96x92544 40000x130  log_softmax 3000x9000
causal_softmax 24x2000x2000  layer_norm 6000x1280 50000x192 900x5120  rms_norm 3000x3072 200x2560  add_norm 7000x1536
matmul 3000x1280x5120 700x700x700  linear 12x5120x5120 200x1536x6144 6000x384x1536 1500x6144x1536
layer_norm_linear 30000x96x288 3x1280x3840  linear_gelu 5000x1152x4608
"""
FIRST_CALL_WORKLOADS = """
bias_gelu 6000x1536  softmax 700x20000  layer_norm 6000x1280  matmul 3000x1280x5120  layer_norm_linear 5000x1152x3456
layer_norm_linear_gelu 3x1280x3840
"""
SEARCH_TIME_WORKLOADS = "layer_norm 6000x1280  linear 200x1536x6144"


def _parse_workloads(text: str) -> list[workloads.Workload]:
    return workloads.parse_workloads(text.split(), [torch.bfloat16])


def measure_quality() -> list[dict[str, Any]]:
    """Score each mode's choice in a later, separate full sweep, so that timing noise does not bias it."""
    results = []
    for workload in _parse_workloads(HELD_OUT_WORKLOADS):
        with tw.tune("quick", again=True) as quick_tuning:
            workload.run("cuda", backward=True)
        with tw.tune("full", again=True) as full_tuning:
            workload.run("cuda", backward=True)
        quick_configs = {sweep.task: sweep.winner.config for sweep in quick_tuning.sweeps}
        for sweep in (sweep for sweep in full_tuning.sweeps if sweep.task in quick_configs):
            trials = [trial for trial in sweep.trials if trial.error is None]
            scores = {trial.config: search.get_score(trial) for trial in trials}
            task_name = " ".join(sweep.task.split()[:2])
            result = {"workload": str(workload), "task": task_name, "configurations": len(trials)}
            # Trials are in the cost model's order, so `off` selects the first.
            for mode, config in (("quick", quick_configs[sweep.task]), ("off", trials[0].config)):
                result[mode] = round(min(scores.values()) / scores[config], 3)
            results.append(result)
    return results


@triton.jit
def _empty_kernel(CHOICE: tl.constexpr) -> None:
    pass


def _make_untuned_plan(device: Any, build: Callable[[Plan], None], neighbors: Any = ()) -> Plan:
    plan = Plan(device, search.select_by_cost_model)
    build(plan)
    return plan


def _measure_triton_autotune(run: Callable[[], None]) -> float:
    """Return the seconds that `triton.autotune` takes over the configurations of each task in `run`.

    A `triton.Config` cannot select between kernels, so each one's `pre_hook` compiles and launches the actual kernels.
    """
    with (
        mock.patch.object(search, "make_plan", _make_untuned_plan),
        mock.patch("tileweld.runtime.launcher.generate_launcher", return_value=lambda *tensors: (None,)),
        records.record_calls() as calls,
    ):
        run()
    device, start_time = get_device_properties(torch.device("cuda", 0)), time.perf_counter()
    for task in (step.task for call in calls for step in call.plan.steps):  # type: ignore[union-attr]
        scratch, configs = Scratch(task.get_views().values(), device), task.rank_configs(device)

        @functools.cache
        def get_runner(index: int, task: Any = task, scratch: Scratch = scratch, configs: Any = configs) -> Any:
            plan = Plan(device, search.select_by_cost_model)
            plan.add_choice(Choice(task, configs[index], "cost model"))
            return scratch.make_runner(plan.launches)

        hooks = [lambda _, index=index, get_runner=get_runner: get_runner(index)() for index in range(len(configs))]
        triton.autotune([triton.Config({"CHOICE": 0}, pre_hook=hook) for hook in hooks], key=[])(_empty_kernel)[(1,)]()
    return time.perf_counter() - start_time


def _print_first_call_seconds(workload_text: str, method: str) -> None:
    """In a child process, time one forward call once stdin is closed. CUDA starts first, and no table is used."""
    (workload,) = _parse_workloads(workload_text)
    run = functools.partial(workloads.OPERATORS[workload.operator].function, *workload.create_tensors("cuda", False))
    torch.cuda.synchronize()
    if method != "default":  # excludes Triton's one-time initialization from both search times
        _empty_kernel[(1,)](0)
    print("ready", flush=True)
    sys.stdin.read()
    if method == "triton.autotune":
        print(_measure_triton_autotune(run), flush=True)
        return
    start_time = time.perf_counter()
    with mock.patch.object(cache, "load_builtin_tables", dict):
        run()
    torch.cuda.synchronize()
    print(time.perf_counter() - start_time, flush=True)


def _measure_first_calls(calls: list[tuple[workloads.Workload, str]]) -> list[float]:
    """Each (workload, method) gets a process with empty caches. They start in parallel, and are timed one at a time."""
    with tempfile.TemporaryDirectory() as cache_root, contextlib.ExitStack() as stack:
        processes: list[Any] = []
        for index, (workload, method) in enumerate(calls):
            cache_paths = dict.fromkeys(("TRITON_CACHE_DIR", "TILEWELD_CACHE_DIR"), f"{cache_root}/{index}")
            argv = [sys.executable, "-m", "bench.tuner", "--first-call", " ".join(str(workload).split()[:2]), method]
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            environment = os.environ | cache_paths | {"TILEWELD_AUTOTUNE": "quick"}
            processes.append(stack.enter_context(subprocess.Popen(argv, env=environment, **pipes)))
        for process in processes:
            process.stdout.readline()
        seconds = []
        for process in processes:
            process.stdin.close()
            seconds.append(round(float(process.stdout.readline()), 2))
            print(*process.args[-2:], seconds[-1], "s", flush=True)
        return seconds


def measure_cold_starts() -> dict[str, dict[str, Any]]:
    first_calls, searches = _parse_workloads(FIRST_CALL_WORKLOADS), _parse_workloads(SEARCH_TIME_WORKLOADS)
    calls = [(workload, "default") for workload in first_calls]
    calls += [(workload, method) for workload in searches for method in ("quick", "triton.autotune")]
    seconds = iter(_measure_first_calls(calls))
    return {
        "first_calls": {str(workload): next(seconds) for workload in first_calls},
        "sweep_seconds": {str(workload): [next(seconds), next(seconds)] for workload in searches},
    }


def _format_summary(sections: Any) -> list[str]:
    quality = sections["quality"]
    quick, off = ([result[mode] for result in quality] for mode in ("quick", "off"))
    scope = f"{len(quality)} tasks of {len({result['workload'] for result in quality})} shapes"
    rows = [
        (f"Quality of `quick`, geometric mean of {scope}", f"{statistics.geometric_mean(quick):.1%}", "97%"),
        ("Quality of `quick`, worst task", f"{min(quick):.1%}", "90%"),
        ("Quality of `off`, geometric mean", f"{statistics.geometric_mean(off):.1%}", "90%"),
        ("Quality of `off`, worst task", f"{min(off):.1%}", ""),
    ]
    for name, seconds in sections["cold_starts"]["first_calls"].items():
        rows.append((f"First call of {name}, with empty caches", f"{seconds} s", "5 s"))
    for name, (quick_seconds, triton_seconds) in sections["cold_starts"]["sweep_seconds"].items():
        ratio = f"{quick_seconds} s / {triton_seconds} s = {quick_seconds / triton_seconds:.2f}"
        rows.append((f"Search time of `quick` over `triton.autotune`, {name}", ratio, "0.1"))
    return report.format_table(["Metric", "Measured", "Target"], map(report.format_row, rows))


PAGE = report.PageTemplate("Autotuner", "python -m bench.tuner", _format_summary)


def main() -> None:
    parser = argparse.ArgumentParser(prog=PAGE.command, description=__doc__)
    parser.add_argument("--out", type=Path, metavar="STEM", help="write STEM.json and .md (default: in bench/results/)")
    parser.add_argument("--first-call", nargs=2, help=argparse.SUPPRESS)
    arguments = command.parse_arguments(parser)
    if arguments.first_call:
        return _print_first_call_seconds(*arguments.first_call)
    stem = arguments.out or report.get_default_stem("-tuner")
    sections: dict[str, Any] = {"environment": report.get_environment()}
    for name, measure_section in (("quality", measure_quality), ("cold_starts", measure_cold_starts)):
        print(f"Measuring {name}.", flush=True)
        with use_empty_tuning_cache():
            sections[name] = measure_section()
        stem.with_suffix(".json").write_text(json.dumps(sections, indent=1) + "\n", encoding="utf-8")
    stem.with_suffix(".md").write_text(PAGE.format_page(sections["environment"], sections), encoding="utf-8")
    print(*_format_summary(sections), sep="\n")


if __name__ == "__main__":
    main()

"""`tileweld tune`, `explain` and `cache`."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

import tileweld as tw
from tileweld import settings
from tileweld.autotune import cache
from tileweld.cli import files, progress, workloads
from tileweld.settings import InputError

_SHAPES = "; ".join(f"{name} {'x'.join(spec.sizes)}" for name, spec in workloads.OPERATORS.items())


def add_commands(commands: Any) -> None:
    tune = commands.add_parser(
        "tune", help="time configurations now, and store the fastest", epilog=f"Operators: {_SHAPES}."
    )
    explain = commands.add_parser(
        "explain", help="show the kernels of a call and their performance", epilog=f"Operators: {_SHAPES}."
    )
    for parser in (tune, explain):
        parser.add_argument("words", nargs="*", metavar="OPERATOR SHAPE", help="such as: linear 16384x768x3072")
        parser.add_argument("--dtype", action="append", help="one or several, such as bf16,fp16 (default: bfloat16)")
        parser.add_argument(
            "--file", type=Path, action="append", default=[], help="more operators and shapes, one operator to a line"
        )
    tune.add_argument("--quick", action="store_true", help="time only the cost model's best estimates")
    tune.add_argument("--again", action="store_true", help="also time what the cache already has")
    tune.add_argument("--forward-only", action="store_true", help="for inference")
    tune.add_argument("--trials", type=Path, metavar="FILE", help="write every trial as JSON")
    tune.set_defaults(run=_run_tune)
    explain.add_argument("--backward", action="store_true")
    explain.add_argument("--json", action="store_true")
    explain.set_defaults(run=_run_explain)
    parser = commands.add_parser("cache", help="show, export or import the stored choices")
    parser.add_argument("action", choices=("show", "export", "import"), nargs="?", default="show")
    parser.add_argument("file", type=Path, nargs="?")
    parser.set_defaults(run=_run_cache)


def _collect_workloads(arguments: argparse.Namespace) -> list[workloads.Workload]:
    dtypes = workloads.parse_dtypes(",".join(arguments.dtype or ["bfloat16"]))
    lines = [("", " ".join(arguments.words))]
    for path in arguments.file:
        for line_number, line in enumerate(files.read_lines(path), 1):
            lines.append((f"{path}:{line_number}: ", line.partition("#")[0]))
    if not (requested := workloads.parse_lines(lines, dtypes)):
        raise InputError("name an operator and a shape, such as: linear 16384x768x3072")
    return requested


def _get_device() -> str:
    return "cuda" if torch.cuda.is_available() and not settings.is_interpreting() else "cpu"


def _run_tune(arguments: argparse.Namespace) -> int:
    requested, device = _collect_workloads(arguments), _get_device()
    if device != "cuda":
        raise InputError("tuning times kernels on a GPU, and none is in use")
    for workload in requested:
        workload.check_memory(device, backward=not arguments.forward_only)
    if arguments.trials:
        files.check_writable(arguments.trials)  # fail before tuning, which takes minutes
    with tw.tune("quick" if arguments.quick else "full", again=arguments.again) as tuning:
        for index, workload in enumerate(requested):
            progress.show_progress(index, len(requested), str(workload))
            for backward in (False,) if arguments.forward_only else (False, True):
                workload.run(device, backward)
        progress.show_progress(len(requested), len(requested), "done")
    status_stream = files.get_status_stream(arguments.trials)
    for sweep in tuning.sweeps:
        name, best = " ".join(sweep.task.split()[:2]), sweep.winner
        print(f"{name}: {best.config}, {best.microseconds:.1f} µs, best of {len(sweep.trials)}", file=status_stream)
    if arguments.trials:
        files.write_in_place(arguments.trials, json.dumps(tuning.records(), indent=1) + "\n")
    if not cache.get_user_cache().is_persistent:
        raise InputError(f"the choices could not be stored in {settings.get_cache_path()}")
    print(f"Stored {len(tuning.sweeps)} new choices in {settings.get_cache_path()}", file=status_stream)
    return 0


def _run_explain(arguments: argparse.Namespace) -> int:
    requested, device = _collect_workloads(arguments), _get_device()
    for workload in requested:
        workload.check_memory(device, arguments.backward)
    reports = {str(workload): tw.explain(workload.run, device, arguments.backward) for workload in requested}
    if arguments.json:
        print(json.dumps({name: report.as_data() for name, report in reports.items()}, indent=1))
    else:
        print("\n\n".join(f"{name}\n{report}" for name, report in reports.items()))
    return 0


def _run_cache(arguments: argparse.Namespace) -> int:
    cache_path, path = settings.get_cache_path(), arguments.file
    if arguments.action == "show":
        entries = cache.read_entries(path) if path else cache.read_cache_file(cache_path)
        print(f"{path or cache_path}: {len(entries)} choices")
    elif path is None:
        raise InputError(f"cache {arguments.action} needs a file")
    elif arguments.action == "import":
        entries = cache.read_entries(path)
        cache.merge_into(cache_path, entries)
        print(f"Copied {len(entries)} choices from {path} to {cache_path}")
    else:
        if not (entries := cache.read_cache_file(cache_path)):
            raise InputError(f"{cache_path} has no choices to export; run `tileweld tune` first")
        if files.is_stream(path):
            files.write_in_place(path, cache.format_entries(entries))
        else:
            cache.merge_into(path, entries)
        print(f"Copied {len(entries)} choices from {cache_path} to {path}", file=files.get_status_stream(path))
    return 0

"""The command-line arguments and the main loop that the benchmarks share."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from bench import report, workers
from bench.comparison import Options
from bench.targets import BASELINES, Result, was_timed


def _parse_baselines(text: str) -> tuple[str, ...]:
    by_lowercase, names = {name.lower(): name for name in BASELINES}, text.lower().replace(",", " ").split()
    if unknown := [name for name in names if name not in by_lowercase]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(BASELINES)}")
    return tuple(by_lowercase[name] for name in names)


def parse_positive_int(text: str) -> int:
    if not text.strip().isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def make_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=program, description=description)
    add = parser.add_argument
    add("filters", nargs="*", metavar="TEXT", help="run the cases whose name or pass contains one of these")
    add("--skip", nargs="+", default=[], metavar="TEXT", help="skip the cases whose name or pass contains one of these")
    add("--baselines", type=_parse_baselines, default=BASELINES, help=f"of {','.join(BASELINES)}; eager always runs")
    add(
        "--compile-timeout",
        type=parse_positive_int,
        default=Options().compile_timeout,
        metavar="SECONDS",
        help="for each baseline (default: %(default)s)",
    )
    add("--jobs", type=parse_positive_int, help="compile processes (default: as many as cores and GPU memory allow)")
    add("--profile", action="store_true", help="also print a profile of Tileweld's call")
    add("--out", type=Path, metavar="STEM", help="write or update STEM.json and STEM.md (default: in bench/results/)")
    return parser


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line, and exit if there is no GPU."""
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    return arguments


def get_options(arguments: argparse.Namespace) -> Options:
    return Options(arguments.baselines, arguments.compile_timeout, profile=arguments.profile)


def get_result_keys(jobs: Iterable[workers.Job]) -> list[report.ResultKey]:
    return [report.get_key(result) for job in jobs for result in job.make_empty_results()]


def filter_jobs[JobType: workers.Job](jobs: Iterable[JobType], arguments: argparse.Namespace) -> list[JobType]:
    def normalize_text(text: str) -> str:
        return text.lower().replace("×", "x")

    def matches_any(job: workers.Job, substrings: Sequence[str]) -> bool:
        names = [normalize_text(" ".join(key)) for key in get_result_keys([job])]
        return any(normalize_text(substring) in name for name in names for substring in substrings)

    return [job for job in jobs if matches_any(job, arguments.filters or [""]) and not matches_any(job, arguments.skip)]


def run_benchmark(
    make_jobs: Callable[[], Sequence[workers.Job]],
    arguments: argparse.Namespace,
    save_result: Callable[[Result], None],
    format_result: Callable[[Result], str],
    **worker_options: Any,
) -> int:
    """Save and print each result as it arrives, so that an interrupt loses none. Return 1 if any case failed."""
    unmeasured = set(get_result_keys(make_jobs()))
    if not unmeasured:
        raise SystemExit("No case is selected. Filters match substrings of the names in the result tables.")
    for result in workers.run_jobs(make_jobs, arguments.jobs, **worker_options):
        details = [*(f"{name}: {error}" for name, error in result["errors"].items()), *result.pop("profile", ())]
        save_result(result)
        print(format_result(result), *details, sep="\n    ", flush=True)
        if was_timed(result):
            unmeasured.discard(report.get_key(result))
    if unmeasured:
        print(f"Cases not measured: {len(unmeasured)}")
    return int(bool(unmeasured))

"""Measures the host time and memory of new row counts, and the stalls of growing ones: `python -m bench.shapes`."""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

import tileweld as tw
from bench import command, report

_MAX_EXTRA_US, _MAX_GROWTH_MIB = 100, 50


class Problem(NamedTuple):
    device: str = "cuda"
    width: int = 2048
    hidden_width: int = 8192
    bucket: Sequence[int] = range(1025, 2049, 4)
    distinct_row_counts: Sequence[int] = range(1, 10_001)
    growing_row_counts: Sequence[int] = tuple(2**exponent for exponent in range(4, 14))


def _make_operators(problem: Problem) -> dict[str, Callable[[Tensor], Tensor]]:
    def make_parameter(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=problem.device).div_(64).requires_grad_()

    gate, up = (make_parameter(problem.hidden_width, problem.width) for _ in range(2))
    down, scale = make_parameter(problem.width, problem.hidden_width), make_parameter(problem.width)
    labels = torch.zeros(max(problem.bucket), dtype=torch.int64, device=problem.device)
    return {
        "GELU": tw.gelu,
        "RMSNorm": lambda x: tw.rms_norm(x, (problem.width,), scale),
        "linear": lambda x: tw.linear(x, gate),
        "gated MLP": lambda x: tw.gated_mlp(x, gate, up, down, norm=tw.Norm.rms(scale), residual=x),
        "linear+cross-entropy": lambda x: tw.linear_cross_entropy(x, gate, labels[: len(x)]),
    }


def _time_passes(problem: Problem, operator: Callable[[Tensor], Tensor], row_count: int) -> tuple[float, float]:
    """Return the host seconds of forward and of backward. The GPU is idle at the start, and is not waited for."""
    x = torch.zeros(row_count, problem.width, dtype=torch.bfloat16, device=problem.device, requires_grad=True)
    torch.get_device_module(problem.device).synchronize()
    start_time = time.perf_counter()
    out = operator(x)
    forward_end_time = time.perf_counter()
    out.backward(out.detach())
    return forward_end_time - start_time, time.perf_counter() - forward_end_time


def _format_row(work: str, value: float, unit: str, limit: float | None) -> str:
    target = "" if limit is None else f"{'**missed:** ' * (value > limit)}at most {limit}"
    return report.format_row([work, f"{value:.1f} {unit}", target])


def measure_rows(problem: Problem) -> Iterator[str]:
    operators = _make_operators(problem)
    mlp = operators["gated MLP"]
    first_seconds, *later_seconds = (sum(_time_passes(problem, mlp, count)) for count in problem.growing_row_counts)
    yield _format_row("gated MLP, first row count", first_seconds, "s", None)
    yield _format_row("gated MLP, longest stall as the row count doubles", max(later_seconds), "s", None)
    yield _format_row("gated MLP, all stalls as the row count doubles", sum(later_seconds), "s", None)

    for name, operator in operators.items():
        row_counts = random.Random(0).sample(problem.bucket, len(problem.bucket))
        # A shape's third call is the first that costs what all later ones do.
        samples = [[_time_passes(problem, operator, count) for _ in range(3)] for count in row_counts]
        for index, pass_name in enumerate(("forward", "backward")):
            extra_us = 1e6 * statistics.median(first[index] - third[index] for first, _, third in samples)
            yield _format_row(f"{name}, {pass_name}: extra host time at a new row count", extra_us, "µs", _MAX_EXTRA_US)

    resident_bytes = psutil.Process().memory_info().rss
    for row_count in problem.distinct_row_counts:
        _time_passes(problem, mlp, row_count)
    growth_mib = (psutil.Process().memory_info().rss - resident_bytes) / 2**20
    work = f"gated MLP, host memory for {len(problem.distinct_row_counts):,} row counts"
    yield _format_row(work, growth_mib, "MiB", _MAX_GROWTH_MIB)


def main() -> int:
    command.parse_arguments(argparse.ArgumentParser("python -m bench.shapes", description=__doc__))
    with tempfile.TemporaryDirectory() as directory:
        os.environ |= {name: f"{directory}/{name}" for name in ("TRITON_CACHE_DIR", "TILEWELD_CACHE_DIR")}
        print(report.format_environment(report.get_environment()), "", sep="\n")
        print(*report.format_table(["Work", "Measured", "Target"], measure_rows(Problem())), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())

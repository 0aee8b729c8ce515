"""Measures one decode step, `decode_attention` on a long context, and the first call: `python -m bench.decoding`."""

import argparse
import functools
import itertools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tileweld as tw
from bench import command, report, timing
from bench.models.architectures import LLAMA
from bench.models.workload import GENERATE, ModelWorkload, count_step_bytes

_MIN_STEP_PERCENT, _MIN_ATTENTION_PERCENT, _MAX_FIRST_CALL_SECONDS = 80, 85, 1
_HEAD_COUNT, _KV_HEAD_COUNT = 32, 8
_TOLERANCE = 0.02  # relative, in L2 norm


class Problem(NamedTuple):
    device: str = "cuda"
    workload: ModelWorkload = ModelWorkload(LLAMA, GENERATE, 1, 64, {}, 0)
    context_length: int = 16384
    attention_shapes: tuple[tuple[int, int], ...] = ((1, 128), (16, 128), (1, 64), (16, 64))  # (batch size, head size)


def _format_target(description: str, is_met: bool) -> str:
    return description if is_met else f"**missed:** {description}"


def _format_bandwidth_row(work: str, byte_count: int, microseconds: float, peak_gb_s: float, target: int) -> str:
    percent = 100 * byte_count / microseconds / (1e3 * peak_gb_s)
    measured = f"{microseconds:.1f} µs, {percent:.1f}% of {peak_gb_s} GB/s"
    return report.format_row([work, measured, _format_target(f"{target}%", percent >= target)])


def measure_step(problem: Problem, peak_gb_s: float) -> str:
    """Time the GPU from one token's logits to the next, which includes the selection of the token."""
    workload, events = problem.workload, []
    model = workload.build_model(problem.device)
    generate = workload.make_step("tileweld", model)

    def record_event(input_ids: Tensor, scores: Tensor) -> Tensor:
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()
        return scores

    generate()
    generate(logits_processor=[record_event], min_new_tokens=None, eos_token_id=None)
    events[-1].synchronize()
    microseconds = 1e3 * statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))
    work = f"{workload.architecture.name}, one step on the device"
    return _format_bandwidth_row(work, count_step_bytes(model), microseconds, peak_gb_s, _MIN_STEP_PERCENT)


def _run_sdpa(packs_heads: bool, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, _: Tensor) -> Tensor:
    """It neither rotates nor writes the caches, whose last rows already hold `k` and `v`."""
    query = q.view(len(q), _KV_HEAD_COUNT, -1, q.shape[-1]) if packs_heads else q
    return F.scaled_dot_product_attention(query, keys, values, enable_gqa=not packs_heads).reshape(q.shape)


def measure_attention(problem: Problem, batch_size: int, head_dim: int, peak_gb_s: float) -> Iterator[str]:
    length, options = problem.context_length, {"device": problem.device, "dtype": torch.bfloat16}

    def make_inputs() -> list[Tensor]:
        q = torch.randn(batch_size, _HEAD_COUNT, 1, head_dim, **options)
        caches = [torch.randn(batch_size, _KV_HEAD_COUNT, length, head_dim, **options) for _ in range(2)]
        position = torch.tensor(length - 1, device=problem.device)
        return [q, *(cache[:, :, -1:].clone() for cache in caches), *caches, position]

    # The strongest use of SDPA may make a KV head's query heads its rows.
    functions = {"tileweld": tw.decode_attention} | {flag: functools.partial(_run_sdpa, flag) for flag in (False, True)}
    input_sets = timing.make_input_sets(make_inputs)
    actual, expected, _ = (function(*input_sets[0]).float() for function in functions.values())
    if not (actual - expected).norm() < _TOLERANCE * expected.norm():
        raise ArithmeticError(f"decode_attention differs from SDPA by more than {_TOLERANCE:.0%}")
    input_sets *= 4  # amortizes the launch of the graph
    runs = {
        name: timing.capture_graph(timing.chain_calls([functools.partial(function, *inputs) for inputs in input_sets]))
        for name, function in functions.items()
    }
    times = {
        name: time / len(input_sets) for name, time in timing.measure_interleaved(runs, use_wall_time=False).items()
    }
    microseconds, work = times.pop("tileweld"), f"decode_attention, batch {batch_size}, head size {head_dim}"
    yield _format_bandwidth_row(work, 2 * input_sets[0][3].nbytes, microseconds, peak_gb_s, _MIN_ATTENTION_PERCENT)
    speedup = min(times.values()) / microseconds
    yield report.format_row([f"{work}, over SDPA", f"{speedup:.2f}×", _format_target("1×", speedup >= 1)])


def time_first_call(workload: ModelWorkload, name: str, device: str) -> float:
    """Return how many seconds longer the first call takes than the third."""
    generate, seconds = workload.make_step(name, workload.build_model(device)), []
    for _ in range(3):
        start_time = time.perf_counter()
        generate().tolist()
        seconds.append(time.perf_counter() - start_time)
    return seconds[0] - seconds[2]


def measure_first_calls(problem: Problem) -> Iterator[str]:
    """`measure_step` has filled the compile caches."""
    for name in ("tileweld", "eager"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds = pool.submit(time_first_call, problem.workload, name, problem.device).result()
        target = _format_target(f"at most {_MAX_FIRST_CALL_SECONDS}", seconds <= _MAX_FIRST_CALL_SECONDS)
        work = f"{problem.workload.architecture.name}, extra time of a process's first call"
        yield report.format_row(
            [work, f"{seconds:.2f} s", target] if name == "tileweld" else [f"{work}, unpatched", f"{seconds:.2f} s", ""]
        )


def measure_rows(problem: Problem) -> Iterator[str]:
    peak_gb_s = timing.measure_peak_rates(torch.bfloat16)["peak_gb_s"]
    yield measure_step(problem, peak_gb_s)
    for batch_size, head_dim in problem.attention_shapes:
        yield from measure_attention(problem, batch_size, head_dim, peak_gb_s)
    yield from measure_first_calls(problem)


def main() -> int:
    command.parse_arguments(argparse.ArgumentParser("python -m bench.decoding", description=__doc__))
    print(report.format_environment(report.get_environment("transformers")), "", sep="\n")
    for line in itertools.chain(report.format_table(["Work", "Measured", "Target"], []), measure_rows(Problem())):
        print(line, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())

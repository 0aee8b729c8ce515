"""Timing that stays fair at the power limit, where a kernel's clock frequency depends on what ran before it."""

import functools
import random
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileweld.hardware.properties import get_device_properties
from tileweld.profiling import roofline

type Run = Callable[[], object]
_ROTATED_BYTES = 200 << 20  # four times an H100's L2
_MAX_INPUT_SETS = 64
_SAMPLE_US = 4000
_ROUND_COUNT = 15


def make_input_sets(make_inputs: Callable[[], list[Tensor]]) -> list[list[Tensor]]:
    """Return enough input sets that rotating through them evicts each from L2, up to `_MAX_INPUT_SETS`."""
    first_set = make_inputs()
    extra_count = min(_ROTATED_BYTES // sum(tensor.nbytes for tensor in first_set), _MAX_INPUT_SETS - 1)
    return [first_set, *(make_inputs() for _ in range(extra_count))]


def chain_calls(calls: Sequence[Run]) -> Run:
    def run_calls() -> None:
        for call in calls:
            call()

    return run_calls


def has_host_sync(run: Run) -> bool:
    """Return whether `run` synchronizes with the host. Capturing it would fail, and can leave CUDA unusable."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the debug mode warns that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except RuntimeError as error:
            if "synchronizing" in str(error):
                return True
            raise
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return False


@functools.cache
def _get_capture_stream() -> torch.cuda.Stream:
    """All captures share one stream, since cuBLAS keeps a workspace per stream."""
    return torch.cuda.Stream()


def capture_graph(run: Run) -> Run:
    """Capture `run` in a CUDA graph. The returned function replays it, and returns the captured call's output."""
    stream, graph = _get_capture_stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
        stream.synchronize()
        if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0] // 4:
            torch.cuda.empty_cache()  # not allowed during capture
        graph.capture_begin()
        try:
            output = run()
        finally:
            graph.capture_end()

    def replay_graph() -> object:
        graph.replay()
        return output

    return replay_graph


def _measure_mean_us(run: Run, call_count: int, use_wall_time: bool) -> float:
    start_event, end_event = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start_time = time.perf_counter()
    start_event.record()
    for _ in range(call_count):
        run()
    end_event.record()
    end_event.synchronize()
    total_us = (time.perf_counter() - start_time) * 1e6 if use_wall_time else start_event.elapsed_time(end_event) * 1e3
    return total_us / call_count


def truncate_to_sample(calls: Sequence[Run]) -> Sequence[Run]:
    """Return the calls that fill one sample. If any are dropped, the calls are too slow for L2 hits to matter."""
    calls[0]()
    torch.cuda.synchronize()
    return calls[: int(_SAMPLE_US / _measure_mean_us(calls[0], 1, use_wall_time=True)) + 1]


def measure_interleaved(
    runs: dict[Any, Run], use_wall_time: bool, round_count: int = _ROUND_COUNT, sample_us: float = _SAMPLE_US
) -> dict[Any, float]:
    """Return each run's median microseconds. A round takes a sample of about `sample_us` from each, in random order."""
    for run in runs.values():
        run()
    torch.cuda.synchronize()
    call_counts = {name: max(int(sample_us / _measure_mean_us(run, 1, use_wall_time)), 1) for name, run in runs.items()}
    samples: dict[Any, list[float]] = {name: [] for name in runs}
    rng = random.Random(0)
    for _ in range(round_count):
        for name in rng.sample(list(runs), len(runs)):
            samples[name].append(_measure_mean_us(runs[name], call_counts[name], use_wall_time))
    return {name: statistics.median(times) for name, times in samples.items()}


def measure_extra_peak_mib(run: Run) -> float:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - initial_bytes) / 2**20


def measure_peak_rates(dtype: torch.dtype) -> dict[str, float]:
    """Return the bandwidth of a copy kernel and the throughput of a burst of large cuBLAS GEMMs."""
    device = get_device_properties(torch.device("cuda", torch.cuda.current_device()))
    flops_per_us = roofline.measure_peak_flops(device, dtype, torch.backends.cuda.matmul.fp32_precision)
    return {
        "peak_gb_s": round(roofline.measure_peak_bandwidth(device) / 1e3),
        "peak_tflop_s": round(flops_per_us / 1e6, 1),
    }

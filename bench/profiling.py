"""Profiles a step by kernel and, if it is host-bound, by Python function."""

import cProfile
import pstats
import re
from collections import Counter
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from bench import workers
from bench.timing import Run

_MAX_ENTRIES, _MAX_NAME_LENGTH = 16, 110
_HOST_BOUND_UTILIZATION = 0.85  # device time over wall time, below which the host is profiled too
_NAME_PREFIXES = re.compile(r"void |at::native::|\(anonymous namespace\)::|c10::|std::")


def profile_run(run: Run, wall_us: float | None, device: str) -> list[str]:
    """Return the lines of a profile of `run`. If `wall_us` is None, only the device is profiled."""
    try:
        kernels = _trace_kernels(run, device.split(":")[0].upper())
    except Exception as error:  # some machines do not permit tracing
        return [workers.format_error(error), *_profile_host(run)]
    times, call_counts, busy_us, previous_end = Counter(), Counter(), 0.0, 0.0
    for start, end, name in sorted(kernels):
        # With programmatic dependent launch, a kernel only waits while it overlaps its predecessor.
        duration = max(end - max(start, previous_end), 0)
        busy_us, previous_end = busy_us + duration, max(end, previous_end)
        times[name] += duration
        call_counts[name] += 1
    wall_text = "" if wall_us is None else f" of {wall_us / 1e3:.3f} ms"
    lines = [f"device busy {busy_us / 1e3:.3f} ms{wall_text}, in {len(kernels)} kernels:"]
    lines += [f"{time / 1e3:8.3f} ms {call_counts[name]:5}× {name}" for name, time in times.most_common(_MAX_ENTRIES)]
    return lines + (_profile_host(run) if busy_us < _HOST_BOUND_UTILIZATION * (wall_us or 0) else [])


def _trace_kernels(run: Run, device_type: str) -> list[tuple[float, float, str]]:
    with torch.profiler.profile(activities=[getattr(ProfilerActivity, device_type)]) as profiler:
        run()
    events = (event for event in profiler.events() if event.device_type == getattr(DeviceType, device_type))
    return [
        (event.time_range.start, event.time_range.end, _NAME_PREFIXES.sub("", event.name)[:_MAX_NAME_LENGTH])
        for event in events
    ]


def _profile_host(run: Run) -> list[str]:
    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profiler:
        run()
    stats = sorted(pstats.Stats(profiler).stats.items(), key=lambda item: -item[1][2])
    lines = ["host, self time under cProfile:"]
    for (file, line, function), (_, call_count, self_seconds, *_) in stats[:_MAX_ENTRIES]:
        location = f" {Path(file).name}:{line}" if line else ""
        lines.append(f"{self_seconds * 1e3:8.3f} ms {call_count:5}× {function}{location}")
    return lines

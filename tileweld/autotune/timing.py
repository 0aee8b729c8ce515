"""Measures the device time of launches, with a cold L2 cache and in shuffled order."""

import random
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from tileweld.compat.torch_runtime import enqueue_sleep
from tileweld.hardware.properties import DeviceProperties
from tileweld.runtime.thread_pool import compilation_pool

_BUDGET_US = 3000  # per sequence
_WARMUP_US = 300_000  # to reach the power cap
_SUSTAINED_SAMPLE_US = 3000
_MIN_ROUNDS, _MAX_ROUNDS = 5, 15
_SLEEP_CYCLES_PER_STEP = 150_000  # the GPU sleeps while the host enqueues a sequence
_MAX_ATTEMPTS = 4

type Step = Callable[[], object]


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def time_sequences(
    sequences: Sequence[Sequence[Step]], device: DeviceProperties, sustained: bool = False, calls_per_step: int = 1
) -> list[list[float]]:
    """Return the median microseconds of each step of each sequence. L2 is flushed before each sequence.

    At the power cap, a kernel's clock rate depends on what ran before it, so each round shuffles the sequences. The
    ranking of large GEMMs also changes there: `sustained` first runs the GPU up to the cap, and repeats each step.
    """
    compilation_pool.join_threads()  # they take the GIL, which would delay launches
    flush_buffer = torch.zeros(device.l2_bytes // 2, dtype=torch.int32, device=device.torch_device)
    generator = random.Random(0)
    samples: list[list[list[float]]] = [[] for _ in sequences]  # indexed by sequence, round and step

    def enqueue_sequence(index: int, repeat_count: int) -> list[torch.cuda.Event]:
        flush_buffer.max()  # flush by reading, since dirty lines would add their write-back to the measured time
        events = [_record_event()]
        for step in sequences[index]:
            for _ in range(repeat_count):
                step()
            events.append(_record_event())
        return events

    def enqueue_after_sleep(index: int) -> list[torch.cuda.Event]:
        """Retry with a longer sleep if the GPU starts before all is enqueued, since host time would be measured."""
        for attempt in range(_MAX_ATTEMPTS):
            enqueue_sleep(_SLEEP_CYCLES_PER_STEP * len(sequences[index]) * (1 + calls_per_step // 4) * 4**attempt)
            events = enqueue_sequence(index, 1)
            if not events[0].query():
                break
        return events

    def run_rounds(round_count: int, repeat_count: int) -> None:
        order = [index for _ in range(round_count) for index in generator.sample(range(len(sequences)), len(sequences))]
        recorded = [
            enqueue_after_sleep(index) if repeat_count == 1 else enqueue_sequence(index, repeat_count)
            for index in order
        ]
        for index, events in zip(order, recorded, strict=True):
            events[-1].synchronize()
            samples[index].append([1000 * start.elapsed_time(stop) / repeat_count for start, stop in pairwise(events)])

    run_rounds(1, 1)
    pilot_us = [sum(rounds.pop()) for rounds in samples]
    fastest_us = min(pilot_us)
    if sustained:
        for _ in range(int(_WARMUP_US / fastest_us) + 1):
            for step in sequences[pilot_us.index(fastest_us)]:
                step()
        run_rounds(_MIN_ROUNDS, max(int(_SUSTAINED_SAMPLE_US / fastest_us), 2))
    else:
        run_rounds(min(max(int(_BUDGET_US / fastest_us), _MIN_ROUNDS), _MAX_ROUNDS), 1)
    return [[statistics.median(times) for times in zip(*rounds, strict=True)] for rounds in samples]

"""A model at a new sequence length in every step, so that no per-shape cache hides the cost of planning."""

import functools
import itertools
import random

from bench import timing
from bench.comparison import Options
from bench.models.measure import ModelJob
from bench.models.workload import ModelWorkload, Step
from bench.targets import REPEATED

_ALIGNMENT = 16  # Triton specializes kernels on whether an integer argument is a multiple of this
_WARM_UP_PAIR_COUNT = _ALIGNMENT // 2
_ROUND_COUNT = 9


def get_length_pairs(min_length: int, max_length: int, index: int, count: int) -> list[tuple[int, int]]:
    """Return the lengths of implementation `index` of `count`, which are disjoint from those of the others.

    Every pair has the mean of the range. Each of the first two runs of `_WARM_UP_PAIR_COUNT` pairs has every residue
    modulo `_ALIGNMENT`. `max_length` is excluded, since the correctness check uses it.
    """
    rng = random.Random(0)
    residue_classes = [
        list(range(start, max_length, _ALIGNMENT)) for start in range(min_length + 1, min_length + _ALIGNMENT, 2)
    ]
    for lengths in residue_classes:
        rng.shuffle(lengths)
    groups = list(itertools.zip_longest(*residue_classes))[index::count]
    return [(length, min_length + max_length - length) for group in groups for length in group if length]


class VariableLengthJob(ModelJob):
    def __init__(self, workload: ModelWorkload, options: Options) -> None:
        super().__init__(workload, options)
        names = self.comparison.names
        self.length_pairs = {
            name: iter(get_length_pairs(workload.min_length, workload.length, index, len(names)))
            for index, name in enumerate(names)
        }

    def run_length_pair(self, name: str, step: Step) -> None:
        for length in next(self.length_pairs[name]):
            step(length=length)

    def run_warm_up_steps(self, name: str, step: Step) -> None:
        step()
        for _ in range(_WARM_UP_PAIR_COUNT):
            self.run_length_pair(name, step)

    def make_timed_run(self, name: str) -> timing.Run:
        self.run_warm_up_steps(name, self.steps[name])  # compiles the tuned configurations for every alignment
        return functools.partial(self.run_length_pair, name, self.steps[name])

    def make_repeated_run(self) -> timing.Run:
        """Return a pair of steps at the two middle lengths, on a patched model that has run no others."""
        workload = self.workload
        step = workload.make_step("tileweld", workload.build_model(self.options.device))
        length_sum = workload.min_length + workload.length

        def run_pair() -> None:
            for length in (length_sum // 2, length_sum - length_sum // 2):
                step(length=length)

        for _ in range(2):  # a shape's second call adds its guards
            run_pair()
        return run_pair

    def measure_times(self, runs: dict[str, timing.Run]) -> dict[str, float]:
        """A sample is exactly one pair, so all samples have the same mean length."""
        if REPEATED in self.workload.targets:
            runs = runs | {REPEATED: self.make_repeated_run()}
        pair_times = timing.measure_interleaved(runs, use_wall_time=True, round_count=_ROUND_COUNT, sample_us=0)
        return {name: time / 2 for name, time in pair_times.items()}

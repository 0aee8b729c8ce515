"""The state of `tw.tune`. It is global and not thread-local, because autograd runs backward on its own threads."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from tileweld.planning.plan_cache import clear_plan_caches

if TYPE_CHECKING:  # it imports Triton
    from tileweld.autotune.sweep import Trial


class Sweep(NamedTuple):
    task: str  # the tuning key
    trials: list["Trial"]
    winner: "Trial"
    seconds: float


@dataclass
class Tuning:
    """The arguments of a `tw.tune` context, and the sweeps that ran in it."""

    mode: str
    again: bool
    sweeps: list[Sweep] = field(default_factory=list)

    def records(self) -> list[dict[str, Any]]:
        """Return one dictionary per trial, suitable for JSON or a data frame."""
        return [
            {"task": sweep.task, "chosen": trial is sweep.winner, **trial.to_record()}
            for sweep in self.sweeps
            for trial in sweep.trials
        ]


active_tuning: Tuning | None = None


@contextmanager
def _activate_tuning(tuning: Tuning) -> Iterator[Tuning]:
    global active_tuning
    previous, active_tuning = active_tuning, tuning
    clear_plan_caches()
    try:
        yield tuning
    finally:
        active_tuning = previous
        clear_plan_caches()


def tune(mode: str = "full", *, again: bool = False) -> AbstractContextManager[Tuning]:
    """Return a context in which every kernel that runs, and is not in the user's cache, is tuned and stored there.

    `mode` is "full" or "quick". With `again`, cached kernels are tuned too. The context's `sweeps` hold every trial.
    """
    if (normalized_mode := mode.strip().lower()) not in ("quick", "full"):
        raise ValueError(f"mode must be 'quick' or 'full', not {mode!r}")
    return _activate_tuning(Tuning(normalized_mode, again))

"""Records operator calls for `explain` and the tests."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from tileweld.planning.plan_cache import clear_plan_caches

if TYPE_CHECKING:
    from tileweld.planning.plan import Plan


class KernelCall(NamedTuple):
    """An operator call that ran Tileweld's kernels."""

    name: str
    plan: "Plan"
    min_bytes: float  # the memory traffic if each input is read once and each output is written once


class FallbackCall(NamedTuple):
    """An operator call that fell back to PyTorch."""

    name: str
    reason: str


recorded_calls: list[KernelCall | FallbackCall] | None = None  # None outside `record_calls`


def record_call(call: KernelCall | FallbackCall) -> None:
    if recorded_calls is not None:
        recorded_calls.append(call)


@contextmanager
def record_calls() -> Iterator[list[KernelCall | FallbackCall]]:
    """Yield a list to which every operator call in the context is appended.

    Only runners that were made inside the context record calls, so the plan caches are cleared on entry and exit.
    """
    global recorded_calls
    previous_calls, recorded_calls = recorded_calls, []
    clear_plan_caches()
    try:
        yield recorded_calls
    finally:
        recorded_calls = previous_calls
        clear_plan_caches()

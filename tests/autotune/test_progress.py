"""The status line appears on a terminal, once consecutive compilations have taken more than two seconds."""

import io
import time
from types import SimpleNamespace

import pytest

from tileweld.autotune import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def run_compilations(monkeypatch):
    """Return a function that simulates (idle seconds, busy seconds) pairs on a stream, with a mocked clock."""
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.001)
    monkeypatch.setattr(progress, "_end_time", 0.0)

    def run(stream, *intervals):
        monkeypatch.setattr("sys.stderr", stream)
        for idle_seconds, busy_seconds in intervals:
            clock.now += idle_seconds
            with progress.report_progress():
                clock.now += busy_seconds
                time.sleep(0.3)
        return stream.getvalue()

    return run


@pytest.mark.parametrize("intervals", [[(0, 3)], [(0, 1.5), (0.1, 1.4)]], ids=["long", "consecutive"])
def test_status_is_shown_and_then_erased(run_compilations, intervals):
    output = run_compilations(Terminal(), *intervals)
    assert output.startswith("\rTileweld is compiling and tuning kernels: ")
    assert output.endswith(" ready, 3 s\x1b[K\r\x1b[K")


def test_short_compilations_are_silent(run_compilations):
    assert run_compilations(Terminal(), (0, 1.5), (5, 1.5)) == ""


@pytest.mark.parametrize("stream", [io.StringIO(), SimpleNamespace(getvalue=str)], ids=["file", "logger"])
def test_other_streams_get_no_status(run_compilations, stream):
    assert run_compilations(stream, (0, 30)) == ""

"""A progress bar on a terminal, and about five lines in a log."""

import sys

_WIDTH = 24


def show_progress(completed_count: int, total_count: int, text: str) -> None:
    filled_width = _WIDTH * completed_count // total_count
    line = f"[{'#' * filled_width}{'.' * (_WIDTH - filled_width)}] {completed_count}/{total_count} {text}"
    if sys.stderr.isatty():
        print(f"\r{line}\x1b[K", end="\n" if completed_count == total_count else "", file=sys.stderr, flush=True)
    elif completed_count == total_count or completed_count % max(total_count // 5, 1) == 0:
        print(line, file=sys.stderr, flush=True)

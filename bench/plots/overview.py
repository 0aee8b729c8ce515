"""The tables of docs/benchmarks.md that come from the stored results."""

import re
from collections.abc import Iterator
from pathlib import Path

from bench import report
from bench.plots.data import load, stored
from bench.sweep import summary
from bench.verdicts import Result, best_peer, speed_up, verdicts, was_timed

_START, _END = "<!-- Written by `python -m bench.plots`. -->", "<!-- End of what it writes. -->"
_LEVEL = 0.97  # closer than this is within the noise


def _losses(rows: list[Result]) -> Iterator[str]:
    compared = [row for row in rows if was_timed(row) and best_peer(row)]
    for row in sorted(compared, key=lambda row: speed_up(row, "best")):
        if speed_up(row, "best") < _LEVEL:
            yield report.line([row["case"], row["pass"], best_peer(row), f"{1 / speed_up(row, 'best'):.2f}×"])


def _text() -> list[str]:
    found = {name: load(name) for name in ("operators", "models", "sweep") if stored(name).exists()}
    sources = []
    for name, (facts, rows) in found.items():
        link = f"[{name}](../bench/results/{stored(name).stem}.md)"
        short = sum(any(text.startswith("**") for text in verdicts(row)) for row in rows)
        sources.append(report.line([link, str(len(rows)), str(short), report.heading(facts)]))
    text = report.table(["Results", "Rows", "Rows that miss a target", "Measured on"], sources)
    if "sweep" in found:
        text += ["", "### The sweep against its targets", "", *summary.standing(found.pop("sweep").rows)]
    losses = [line for results in found.values() for line in _losses(results.rows)]
    scope = f"Rows of the {' and '.join(found)} where we reach less than {_LEVEL:.0%} of a peer's speed."
    return [
        *text,
        "",
        "### Where peers still win",
        "",
        scope,
        "",
        *report.table(["Work", "Pass", "Peer", "Its speed-up"], losses),
    ]


def update(page: Path) -> None:
    before, _, after = re.split(
        f"{re.escape(_START)}(.*){re.escape(_END)}", page.read_text(encoding="utf-8"), flags=re.S
    )
    page.write_text(before + "\n".join([_START, "", *_text(), "", _END]) + after, encoding="utf-8")

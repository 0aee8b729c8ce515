"""Results files: JSON that a later run can add to, and the Markdown that the docs link to."""

import datetime
import importlib.metadata
import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from bench.verdicts import Result

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "bench" / "results"
_PACKAGES = ("torch", "triton", "liger-kernel", "quack-kernels", "cut-cross-entropy")

type Key = tuple[str, str]


def environment(*more_packages: str) -> dict[str, Any]:
    installed = {
        re.sub("[_.]", "-", package.name.lower()): package.version for package in importlib.metadata.distributions()
    }
    versions = {name: installed[name] for name in (*_PACKAGES, *more_packages) if name in installed}
    return {
        "gpu": torch.cuda.get_device_name(),
        "cuda": torch.version.cuda,
        **versions,
        "date": str(datetime.date.today()),
    }


def heading(facts: dict[str, Any]) -> str:
    return ", ".join(value if name in ("gpu", "date") else f"{name} {value}" for name, value in facts.items())


def default_stem(suffix: str = "") -> Path:
    return RESULTS / (re.sub(r"[^a-z0-9]+", "-", torch.cuda.get_device_name().lower().removeprefix("nvidia ")) + suffix)


def key(row: Result) -> Key:
    return row["case"], row["pass"]


def line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(" ".join(cell.replace("|", "/").split()) for cell in cells) + " |"


def table(columns: Sequence[str], lines: Iterable[str]) -> list[str]:
    return [line(columns), line(["---"] * len(columns)), *lines]


def time_cells(row: Result, names: Iterable[str], unit_us: float = 1, digits: int = 1) -> list[str]:
    times = row["microseconds"]
    return [
        f"{times[name] / unit_us:.{digits}f}" if name in times else "fails" * (name in row["errors"]) for name in names
    ]


def save(path: Path, facts: dict[str, Any], rows: Iterable[Result]) -> None:
    """A line per row, so that the file reads and diffs well. It is swapped in whole, since a run may be cut short."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines, draft = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows), path.with_suffix(".new")
    draft.write_text(f'{{"environment": {json.dumps(facts)}, "rows": [\n{lines}\n]}}\n', encoding="utf-8")
    draft.replace(path)


def read(path: Path) -> tuple[dict[str, Any], list[Result]]:
    document = json.loads(path.read_text(encoding="utf-8"))
    return document["environment"], document["rows"]


class Results:
    """A pair of files. New rows join those already there, unless these are of another GPU, PyTorch or Triton."""

    def __init__(
        self, stem: Path, facts: dict[str, Any], title: str, command: str, body: Callable[[list[Result]], list[str]]
    ) -> None:
        self.path, self.facts, self.title, self.command, self.body = (
            stem.with_suffix(".json"),
            facts,
            title,
            command,
            body,
        )
        self.rows: dict[Key, Result] = {}
        if not self.path.exists():
            return
        earlier, rows = read(self.path)
        if all(earlier.get(name) == facts.get(name) for name in ("gpu", "torch", "triton")):
            self.facts = {name: value for name, value in earlier.items() if name != "date"} | facts
            self.rows = {key(row): row for row in rows}
        else:
            kept = self.path.replace(stem.with_suffix(".previous.json"))
            print(f"{self.path} was measured with another GPU, PyTorch or Triton, and is now {kept.name}.")

    def add(self, row: Result, order: Sequence[Key] = ()) -> None:
        """With an `order`, the file keeps only the rows that it names."""
        self.rows[key(row)] = row
        rows = [self.rows[name] for name in order or self.rows if name in self.rows]
        save(self.path, self.facts, rows)
        source = f"{heading(self.facts)}. Written by `{self.command}`; see [the method](../../docs/benchmarks.md)."
        text = [f"# {self.title}", "", source, *self.body(rows)]
        self.path.with_suffix(".md").write_text("\n".join(text) + "\n", encoding="utf-8")

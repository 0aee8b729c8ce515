"""The result of `patch`."""

import re
from dataclasses import dataclass, field


@dataclass(repr=False)
class Report:
    """Describes the model at the time of `patch`. Both dictionaries are keyed by `model.named_modules()` names."""

    fused: dict[str, str] = field(default_factory=dict)  # what is fused in each block or leaf module
    skipped: dict[str, str] = field(default_factory=dict)  # why a module runs its original code

    def __repr__(self) -> str:
        lines = ["Fused:", *_format_entries(self.fused)] if self.fused else ["Nothing was fused."]
        return "\n".join([*lines, "Skipped:", *_format_entries(self.skipped)] if self.skipped else lines)


def _format_entries(entries: dict[str, str]) -> list[str]:
    """Return aligned lines. Entries with equal text whose names differ only in their indices share one line."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, text in entries.items():
        groups.setdefault((re.sub(r"\b\d+\b", "*", name), text), []).append(name or "(model)")
    rows = [
        (names[0] if len(names) == 1 else f"{len(names)} × {pattern}", text)
        for (pattern, text), names in groups.items()
    ]
    width = max(len(name) for name, _ in rows)
    return [f"  {name:{width}}  {text}" for name, text in rows]

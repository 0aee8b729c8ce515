"""The environment variables that configure Tileweld."""

import os
import re
from pathlib import Path

AUTOTUNE_MODES = ("off", "quick", "full")


class InputError(ValueError):
    """An invalid argument, environment variable or file, as distinct from a ValueError that a kernel raises."""


def _get_variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _get_flag(name: str) -> bool:
    return _get_variable(name).lower() in ("1", "true", "yes", "y", "on")


def is_interpreting() -> bool:
    return _get_flag("TRITON_INTERPRET")


def is_portable_only() -> bool:
    return _get_flag("TILEWELD_PORTABLE")


def get_autotune_mode() -> str:
    value = _get_variable("TILEWELD_AUTOTUNE").lower() or "quick"
    if value not in AUTOTUNE_MODES:
        raise InputError(f"TILEWELD_AUTOTUNE must be one of {', '.join(AUTOTUNE_MODES)}, not {value!r}")
    return value


def get_cache_path() -> Path:
    default = Path(_get_variable("XDG_CACHE_HOME") or "~/.cache") / "tileweld"
    return Path(os.path.expanduser(_get_variable("TILEWELD_CACHE_DIR") or default), "tuning.json")


def get_shared_memory_limit() -> int | None:
    value = _get_variable("TILEWELD_SHARED_LIMIT")
    return parse_bytes(value, "TILEWELD_SHARED_LIMIT") if value else None


def parse_bytes(text: str, name: str) -> int:
    """Parse '65536', '65,536', '64K', '64 KB' or '64KiB'. A KB is 1024 bytes, as in NVIDIA's tables."""
    pattern = r"(0|[1-9][0-9]{0,11}|[1-9][0-9]{0,2}(?:[,_][0-9]{3}){1,3})\s*(k|kb|kib|b)?"
    match = re.fullmatch(pattern, text.strip().lower())
    if not match:
        raise InputError(f"{name} must be a size of at most 12 digits, such as 101376 or 99KB, not {text!r}")
    return int(re.sub("[,_]", "", match[1])) * (1024 if match[2] in ("k", "kb", "kib") else 1)

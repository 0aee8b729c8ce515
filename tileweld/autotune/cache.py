"""Stored tuning choices: the user's cache and the package's built-in tables.

Both are JSON: {"format": "tileweld-tuning", "version": 1, "choices": {gpu: {triton: {task: {source: entry}}}}},
where `source` is a hash of the kernels and an entry is {"config": {...}, "microseconds": ...}.
"""

import functools
import json
import os
import reprlib
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from tileweld import settings
from tileweld.hardware.properties import DeviceProperties
from tileweld.settings import InputError

FORMAT = "tileweld-tuning"
VERSION = 1
TABLES = Path(__file__).with_name("tables")
MAX_FILE_BYTES = 256 << 20  # about a million entries; bounds the read of an endless stream
_MAX_ENTRY_DEPTH = 32  # json.loads accepts nesting on which json.dumps raises RecursionError

type Key = tuple[str, str, str, str]  # gpu, triton, task, source
type Entries = dict[Key, dict[str, Any]]


class CacheWarning(UserWarning):
    """The tuning cache cannot be read or written. Results are unaffected."""


def get_gpu_key(device: DeviceProperties) -> str:
    portable = ", portable" if device.portable_only else ""
    return f"{device.name} ({device.sm_count} SMs, {device.shared_memory_per_block} B shared{portable})"


def read_entries(path: Path) -> Entries:
    """Return the entries of a file or pipe. Raise InputError unless it is blank or a valid tuning file."""
    content = bytearray()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            content += chunk
            if len(content) > MAX_FILE_BYTES:
                raise InputError(f"{path} is not a Tileweld tuning file: it exceeds {MAX_FILE_BYTES >> 20} MiB")
    try:
        document = json.loads(content)
    except RecursionError:
        raise InputError(f"{path} is corrupt: its JSON is nested too deeply") from None
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and not error.doc.strip():
            return {}
        raise InputError(f"{path} is corrupt: it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is not a Tileweld tuning file")
    if (version := document.get("version")) != VERSION:
        raise InputError(f"{path} has format version {reprlib.repr(version)}, and this release reads {VERSION}")
    return dict(_flatten_choices(document.get("choices"), (), path))


def read_cache_file(path: Path) -> Entries:
    """Like `read_entries`, but a missing file is empty, and a FIFO or device is never opened, since that can block."""
    if _is_null_device(path) or _stat_regular_file(path) is None:
        return {}
    return read_entries(path)


def _is_null_device(path: Path) -> bool:
    return os.path.realpath(path) == os.devnull


def _stat_regular_file(path: Path) -> os.stat_result | None:
    """Return None if `path` does not exist, and raise InputError if it is not a regular file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is {'a directory, ' if stat.S_ISDIR(status.st_mode) else ''}not a regular file")
    return status


def _flatten_choices(node: Any, key: tuple[str, ...], path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    location = " > ".join(("choices", *key))
    if not isinstance(node, dict) or (len(key) == 4 and not isinstance(node.get("config"), dict)):
        raise InputError(f"{path} is corrupt at {location}")
    if len(key) < 4:
        for name, child in node.items():
            yield from _flatten_choices(child, (*key, name), path)
    elif _exceeds_depth(node, _MAX_ENTRY_DEPTH):
        raise InputError(f"{path} is corrupt at {location}: the entry is nested too deeply")
    else:
        yield key, node


def _exceeds_depth(node: Any, max_depth: int) -> bool:
    if not isinstance(node, dict | list):
        return False
    children = node.values() if isinstance(node, dict) else node
    return max_depth == 0 or any(_exceeds_depth(child, max_depth - 1) for child in children)


def format_entries(entries: Entries) -> str:
    """Return the text of a tuning file, with one line per task so that it diffs well."""
    tree: dict[str, Any] = {}
    for (gpu, triton, task, source), entry in sorted(entries.items()):
        tree.setdefault(gpu, {}).setdefault(triton, {}).setdefault(task, {})[source] = entry

    def format_node(node: dict[str, Any], depth: int) -> str:
        if depth > 3:
            return json.dumps(node)
        lines = (f"{' ' * depth}{json.dumps(name)}: {format_node(child, depth + 1)}" for name, child in node.items())
        return "{\n" + ",\n".join(lines) + "\n" + " " * (depth - 1) + "}"

    return f'{{"format": "{FORMAT}", "version": {VERSION}, "choices": {format_node(tree, 1)}}}\n'


def merge_into(path: Path, entries: Entries) -> None:
    """Add `entries` to a regular file, atomically and under a lock. An unreadable file is never overwritten."""
    _stat_regular_file(path)  # before the lock file is created, which could be in /dev
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        if status := _stat_regular_file(path):
            if not status.st_mode & stat.S_IWUSR:
                raise PermissionError(f"{path} is read-only")
            entries = read_entries(path) | entries
        temporary_path = path.with_name(f".{path.name}.new")
        try:
            temporary_path.write_text(format_entries(entries), encoding="utf-8")
            if status:
                temporary_path.chmod(stat.S_IMODE(status.st_mode))
            os.replace(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)


class UserCache:
    """One file, read once per process. New choices are kept in memory even when they cannot be written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: Entries = {}
        self.is_persistent = not _is_null_device(path)  # a symlink to /dev/null is deliberate, so it gets no warning
        try:
            self.entries = read_cache_file(path)
        except (OSError, ValueError) as error:
            self._disable_persistence(error)

    def store(self, key: Key, entry: dict[str, Any]) -> None:
        self.entries[key] = entry
        if self.is_persistent:
            try:
                merge_into(self.path, {key: entry})
            except (OSError, ValueError) as error:
                self._disable_persistence(error)

    def _disable_persistence(self, error: Exception) -> None:
        self.is_persistent = False
        advice = "Fix or remove it, or set TILEWELD_CACHE_DIR."
        message = f"Tileweld cannot use its tuning cache, so new choices last only for this process: {error}. {advice}"
        warnings.warn(message, CacheWarning, stacklevel=2)


_open_user_cache = functools.cache(UserCache)


def get_user_cache() -> UserCache:
    return _open_user_cache(settings.get_cache_path())


@functools.cache
def load_builtin_tables() -> dict[tuple[str, str], dict[str, Any]]:
    """Return the built-in entries by (gpu, task): they apply to any Triton version, and are validated on use."""
    tables = (read_entries(path) for path in sorted(TABLES.glob("*.json")))
    return {(gpu, task): entry for table in tables for (gpu, _, task, _), entry in table.items()}

"""The files that commands read and write, any of which can be a pipe or a device."""

import os
import sys
from pathlib import Path
from typing import TextIO

from tileweld.settings import InputError

_MAX_TEXT_BYTES = 16 << 20
_STDIN, _STDOUT, _STDERR = range(3)


def read_lines(path: Path) -> list[str]:
    status = path.stat()
    is_terminal = _is_open_as(path, _STDIN) and os.isatty(_STDIN)
    if (path.is_char_device() or path.is_block_device()) and not (is_terminal or path.samefile(os.devnull)):
        raise InputError(f"{path} is a device, not a text file or a pipe")  # /dev/zero never ends
    if status.st_size > _MAX_TEXT_BYTES:
        raise InputError(f"{path} exceeds {_MAX_TEXT_BYTES >> 20} MiB, the limit for a list of workloads")
    encoding_error = InputError(f"{path} is not UTF-8 text; save it with the UTF-8 encoding")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise encoding_error from None
    if "\0" in text:  # UTF-16 without a byte order mark is valid UTF-8
        raise encoding_error
    return text.split("\n")


def _is_open_as(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False


def _find_output_descriptor(path: Path) -> int | None:
    """Return the descriptor that /dev/stdout or /dev/fd/3 names. A shell may have redirected it to a regular file."""
    if path.exists() and path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    return next((descriptor for descriptor in (_STDOUT, _STDERR) if _is_open_as(path, descriptor)), None)


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, device or open descriptor, which must be written in place."""
    is_special_file = path.exists() and not path.is_file() and not path.is_dir()
    return is_special_file or _find_output_descriptor(path) is not None


def get_status_stream(output_path: Path | None) -> TextIO:
    """Return stdout, or stderr if stdout receives the content of `output_path`."""
    return sys.stderr if output_path is not None and _is_open_as(output_path, _STDOUT) else sys.stdout


def check_writable(path: Path) -> None:
    """Do not open a stream for this: closing a FIFO signals end of file to its reader."""
    if path.is_dir():
        raise InputError(f"{path} is a directory, not a regular file")
    if not is_stream(path):
        path.open("a").close()


def write_in_place(path: Path, text: str) -> None:
    # Reopening a descriptor by name would truncate a file that the shell opened with >>.
    descriptor = _find_output_descriptor(path)
    with open(path if descriptor is None else descriptor, "w", encoding="utf-8", closefd=descriptor is None) as file:
        file.write(text)

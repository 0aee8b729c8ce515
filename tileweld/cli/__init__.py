"""The `tileweld` command."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from tileweld import __version__
from tileweld.cli import demo, memory, occupancy, tuning
from tileweld.settings import InputError


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _ArgumentParser(prog="tileweld", description="Fused Triton kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, tuning, occupancy):
        module.add_commands(commands)
    try:
        arguments = parser.parse_args(argv)
        return arguments.run(arguments)
    except (InputError, OSError) as error:
        message = str(error)
    except (MemoryError, RuntimeError) as error:
        if not memory.is_out_of_memory(error):
            raise
        # The first two sentences give the device and the size. The rest are allocator statistics.
        message = f"out of memory; use a smaller shape or free some memory. {'. '.join(str(error).split('. ')[:2])}"
    # A message can quote an argument of thousands of digits.
    message = re.sub(r"(\d{24})\d{8,}", r"\1...", " ".join(message.split()))
    print(f"tileweld: {message}", file=sys.stderr)
    return 2

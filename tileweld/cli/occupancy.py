"""`tileweld occupancy`: the occupancy calculation, with no GPU."""

import argparse
import json
import re
from typing import Any

from tileweld.hardware.occupancy import MAX_REGISTERS_PER_THREAD, MAX_THREADS_PER_BLOCK, compute_occupancy
from tileweld.hardware.properties import ARCHITECTURES, DeviceProperties
from tileweld.settings import InputError, parse_bytes

_NVIDIA_DEVICES = {arch: device for arch, device in ARCHITECTURES.items() if arch.startswith("sm_")}
_MAX_SHARED_BYTES = 1 << 20  # above every GPU's limit, so that a kernel that does not fit still reports 0 blocks


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("occupancy", help="how many blocks of a kernel fit an SM, and what limits them")
    parser.add_argument(
        "--arch", required=True, help=", ".join(f"{arch} ({gpu.name})" for arch, gpu in _NVIDIA_DEVICES.items())
    )
    parser.add_argument("--registers", required=True, type=int, help="per thread")
    parser.add_argument("--warps", required=True, type=int, help="per block")
    parser.add_argument("--shared", default="0", help="per block, in bytes or as 99KB")
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(run=run_occupancy)


def parse_arch(text: str) -> DeviceProperties:
    """'sm_90', 'SM90', 'sm_90a', '9.0' and 'H100' are all the same."""
    normalized = re.sub(r"[\s._-]", "", text.lower())
    for arch, device in _NVIDIA_DEVICES.items():
        arch_pattern = f"(sm|compute)?{arch.removeprefix('sm_')}[af]?"
        if re.fullmatch(arch_pattern, normalized) or normalized == device.name.lower().replace(" ", ""):
            return device
    raise InputError(f"--arch must be one of {', '.join(_NVIDIA_DEVICES)}, not {text!r}")


def run_occupancy(arguments: argparse.Namespace) -> int:
    device, shared = parse_arch(arguments.arch), parse_bytes(arguments.shared, "--shared")
    limits = {"registers": MAX_REGISTERS_PER_THREAD, "warps": MAX_THREADS_PER_BLOCK // device.warp_size}
    for name, limit in limits.items():
        if not 1 <= getattr(arguments, name) <= limit:
            raise InputError(f"--{name} must be from 1 to {limit}, not {getattr(arguments, name)}")
    if shared > _MAX_SHARED_BYTES:
        raise InputError(f"--shared must be at most {_MAX_SHARED_BYTES >> 10}KB, not {arguments.shared}")
    result = compute_occupancy(device, arguments.registers, arguments.warps, shared)
    if arguments.json:
        print(json.dumps(result._asdict()))
    else:
        resident = f"{result.blocks_per_sm} blocks and {result.warps_per_sm} warps per SM"
        print(f"{device.arch}: {resident}, occupancy {result.occupancy:.1%}, limited by {result.limited_by}")
        if not result.blocks_per_sm:
            print("A block of this size cannot launch.")
    return 0

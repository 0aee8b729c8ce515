"""Computes how many thread blocks of a kernel fit on one SM, and which resource limits that number."""

from typing import NamedTuple

from tileweld.hardware.properties import DeviceProperties
from tileweld.sizes import round_up

MAX_REGISTERS_PER_THREAD = 255
MAX_THREADS_PER_BLOCK = 1024
_REGISTER_ALLOCATION_UNIT = 256  # per warp
_SHARED_MEMORY_ALLOCATION_UNIT = 128
_SM_PARTITIONS = 4  # each owns a quarter of the register file, and a warp's registers lie within one


class Occupancy(NamedTuple):
    blocks_per_sm: int
    warps_per_sm: int
    occupancy: float
    limited_by: str  # "registers", "shared_memory" or "threads" (the SM's warp and block slots)


def compute_occupancy(device: DeviceProperties, registers: int, num_warps: int, shared_memory_bytes: int) -> Occupancy:
    """Reproduce the CUDA driver's result. `registers` is per thread; the other two counts are per block."""
    max_warps = device.threads_per_sm // device.warp_size
    registers_per_warp = round_up(max(registers, 1) * device.warp_size, _REGISTER_ALLOCATION_UNIT)
    bytes_per_block = round_up(shared_memory_bytes + device.reserved_shared_memory, _SHARED_MEMORY_ALLOCATION_UNIT) or 1
    thread_limit = min(max_warps // num_warps, device.blocks_per_sm)
    register_limit = device.registers_per_sm // _SM_PARTITIONS // registers_per_warp * _SM_PARTITIONS // num_warps
    shared_memory_limit = device.shared_memory_per_sm // bytes_per_block
    limits = {
        "threads": thread_limit if num_warps * device.warp_size <= MAX_THREADS_PER_BLOCK else 0,
        "registers": register_limit if registers <= MAX_REGISTERS_PER_THREAD else 0,
        "shared_memory": shared_memory_limit if shared_memory_bytes <= device.shared_memory_per_block else 0,
    }
    limited_by = min(limits, key=limits.__getitem__)
    block_count = limits[limited_by]
    return Occupancy(block_count, block_count * num_warps, block_count * num_warps / max_warps, limited_by)

"""The cost model of bandwidth-bound kernels.

It only has to rank configurations. Its constants, and those of each task's `estimate_time`, are fitted to full
sweeps of the shapes in bench/table.txt on an H100 and an H200.
"""

import math

from tileweld.hardware.occupancy import compute_occupancy
from tileweld.hardware.properties import DeviceProperties

LAUNCH_US = 2.0  # on the device
HOST_US = 3.0  # per additional launch; device timing excludes it, so scores add it
_MEMORY_LATENCY_US = 1.0  # of a global load on a busy GPU
_INSTRUCTIONS_PER_SM_US = 2e5  # counted per thread


def estimate_streaming_time(
    device: DeviceProperties,
    *,
    traffic_bytes: float,
    program_count: int,
    num_warps: int,
    tile_size: int,
    instructions_per_element: float,
    registers_per_element: float,
    tiles_per_program: int = 1,
    num_stages: int = 1,
    shared_memory_bytes: int = 0,
    round_trips: float = 1,
) -> float:
    """Return the microseconds of a launch that moves `traffic_bytes` in total, in tiles of `tile_size` elements."""
    thread_count = num_warps * device.warp_size
    elements_per_thread = max(tile_size / thread_count, 1)
    registers = int(24 + registers_per_element * elements_per_thread)
    blocks_per_sm = compute_occupancy(device, registers, num_warps, shared_memory_bytes).blocks_per_sm
    if not blocks_per_sm:
        return math.inf
    step_instructions = elements_per_thread * instructions_per_element + 59  # 59 for addressing and reductions
    step_us = step_instructions * thread_count / _INSTRUCTIONS_PER_SM_US
    stall_us = _MEMORY_LATENCY_US * round_trips * max(tiles_per_program / num_stages, 1)
    program_us = 0.26 * stall_us + tiles_per_program * step_instructions / 470
    waves = program_count / (device.sm_count * blocks_per_sm)
    bounds = (
        traffic_bytes / device.bytes_per_us,
        math.ceil(program_count / device.sm_count) * tiles_per_program * step_us,
        (math.ceil(waves) if tiles_per_program > 1 else max(waves, 1)) * program_us,
    )
    # The last two terms are the tail effect, which grows with a program's duration, and the serial start of programs.
    return LAUNCH_US + smooth_max(*bounds) + 0.32 * program_us + 0.01 * min(program_count / device.sm_count, 32)


def estimate_column_sum_time(block_m: int, block_n: int, num_warps: int) -> float:
    """Return the microseconds for a tile's column sums, which use shared memory if a column spans several warps."""
    return block_m * block_n / 3000 if num_warps > 1 and block_m > 1 and 256 * num_warps > block_n else 0


def smooth_max(*bounds: float) -> float:
    """Return the 4-norm of `bounds`: slightly more than their maximum, since they never overlap perfectly."""
    return sum(bound**4 for bound in bounds) ** 0.25

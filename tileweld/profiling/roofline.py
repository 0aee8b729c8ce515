"""The roofline model: a lower bound on a kernel's time, from peak throughputs measured on the device."""

import functools
from typing import NamedTuple

import torch

from tileweld.autotune.timing import time_sequences
from tileweld.hardware.properties import DeviceProperties


class RooflineTime(NamedTuple):
    microseconds: float
    bound: str  # "compute" or "bandwidth"


@functools.cache
def measure_peak_bandwidth(device: DeviceProperties) -> float:
    """Return the bytes per microsecond that an elementwise kernel reads and writes, on far more data than L2 holds."""
    input = torch.ones(2 * device.l2_bytes, dtype=torch.float32, device=device.torch_device)
    output = torch.empty_like(input)
    ((microseconds,),) = time_sequences([[lambda: torch.neg(input, out=output)]], device)
    return 2 * input.nbytes / microseconds


@functools.cache
def measure_peak_flops(device: DeviceProperties, dtype: torch.dtype, float32_precision: str) -> float:
    """Return the FLOPs per microsecond of isolated `torch.mm` calls. `float32_precision` is only a cache key."""
    m, k, n = 32 * device.sm_count, 8192, 4096  # full waves for any common tile size
    generator = torch.Generator(device.torch_device).manual_seed(0)
    a, b, out = (
        torch.randn(shape, dtype=dtype, device=device.torch_device, generator=generator)
        for shape in ((m, k), (n, k), (m, n))
    )
    ((microseconds,),) = time_sequences([[lambda: torch.mm(a, b.T, out=out)]], device)
    return 2 * m * k * n / microseconds


def compute_roofline_time(device: DeviceProperties, flops: float, min_bytes: float, dtype: torch.dtype) -> RooflineTime:
    with torch.cuda.device(device.index):
        memory_us = min_bytes / measure_peak_bandwidth(device)
        compute_us = flops and flops / measure_peak_flops(device, dtype, torch.backends.cuda.matmul.fp32_precision)
    return RooflineTime(compute_us, "compute") if compute_us > memory_us else RooflineTime(memory_us, "bandwidth")

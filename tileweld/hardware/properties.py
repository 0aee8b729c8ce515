"""GPU properties, queried from the driver or, for offline planning, taken from a table of architectures."""

import ctypes
import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tileweld import settings
from tileweld.compat.tracing import assume_constant_result

KIB = 1024
MIB = KIB * KIB


@dataclass(frozen=True)
class DeviceProperties:
    """Sizes are in bytes. The two throughputs are nominal, so that the cost model never depends on timing."""

    name: str
    arch: str
    sm_count: int
    shared_memory_per_sm: int
    shared_memory_per_block: int
    threads_per_sm: int
    blocks_per_sm: int
    l2_bytes: int
    bytes_per_us: float
    matmul_flops_per_sm_us: float
    registers_per_sm: int = 65536
    reserved_shared_memory: int = KIB
    warp_size: int = 32
    index: int | None = None  # None for a GPU that is not present
    portable_only: bool = False
    # Per temporary that only makes a call faster: a padded or bf16x6 copy of an operand, or split-K partial sums.
    max_workspace_bytes: float = field(default=math.inf, compare=False)

    @property
    def interpreted(self) -> bool:
        return self.arch == "interpreter"

    @property
    def torch_device(self) -> "torch.device":
        return torch.device(f"cuda:{self.index}")

    @property
    def is_capturing(self) -> bool:
        if self.index is None:
            return False
        with torch.cuda.device(self.index):
            return torch.cuda.is_current_stream_capturing()

    @property
    def is_hopper(self) -> bool:
        """Whether kernels may use TMA and programmatic dependent launch."""
        return self.arch == "sm_90" and not self.portable_only

    @property
    def supports_tf32(self) -> bool:
        return not self.arch.startswith("gfx") or self.arch == "gfx942"


ARCHITECTURES = {
    device.arch: device
    for device in (
        DeviceProperties("A100", "sm_80", 108, 164 * KIB, 163 * KIB, 2048, 32, 40 * MIB, 1.8e6, 2.6e6),
        DeviceProperties("A10", "sm_86", 72, 100 * KIB, 99 * KIB, 1536, 16, 6 * MIB, 0.55e6, 1.5e6),
        DeviceProperties("L40S", "sm_89", 142, 100 * KIB, 99 * KIB, 1536, 24, 96 * MIB, 0.78e6, 1.8e6),
        DeviceProperties("H100", "sm_90", 132, 228 * KIB, 227 * KIB, 2048, 32, 50 * MIB, 3.0e6, 6.5e6),
        DeviceProperties("B200", "sm_100", 148, 228 * KIB, 227 * KIB, 2048, 32, 126 * MIB, 7.0e6, 12e6),
        DeviceProperties("RTX 5090", "sm_120", 170, 100 * KIB, 99 * KIB, 1536, 24, 96 * MIB, 1.6e6, 1.3e6),
        DeviceProperties("MI300X", "gfx942", 304, 64 * KIB, 64 * KIB, 2048, 32, 32 * MIB, 4.5e6, 2.5e6, 131072, 0, 64),
    )
}

# The interpreter's cost is per operation, whatever the tile size. These values make the cost model prefer large tiles.
INTERPRETER = DeviceProperties("interpreter", "interpreter", 2, 164 * KIB, 163 * KIB, 2048, 1, MIB, 1e12, 1e12)

# CUdevice_attribute numbers
_DRIVER_ATTRIBUTES = {
    "memory_khz": 36,
    "bus_bits": 37,
    "shared_memory_per_sm": 81,
    "registers_per_sm": 82,
    "shared_memory_per_block": 97,
    "blocks_per_sm": 106,
    "reserved_shared_memory": 111,
}
_ACHIEVABLE_BANDWIDTH_FRACTION = 0.9
# As much as cuBLAS's workspace. Dropping a larger one only when memory runs out would change the result's bits.
_DETERMINISTIC_WORKSPACE_BYTES = 32 * MIB


@assume_constant_result
def get_gpu_fallback_reason(device: torch.device) -> str | None:
    """Return why the kernels do not run on this GPU, or None. Before sm_80, Triton uses no tensor cores for them."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():  # fake tensors need no GPU
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return f"the GPU is sm_{major}{minor}, and the kernels need sm_80 or later" if major < 8 else None


def get_device_properties(device: torch.device) -> DeviceProperties:
    """Return the properties of `device`, restricted by the environment variables and deterministic mode."""
    properties = INTERPRETER if device.type == "cpu" else _query_device(device.index)
    shared_bytes = min(properties.shared_memory_per_block, settings.get_shared_memory_limit() or math.inf)
    workspace_bytes = _DETERMINISTIC_WORKSPACE_BYTES if torch.are_deterministic_algorithms_enabled() else math.inf
    return replace(
        properties,
        shared_memory_per_block=int(shared_bytes),
        portable_only=settings.is_portable_only(),
        max_workspace_bytes=workspace_bytes,
    )


@functools.cache
def _query_device(index: int) -> DeviceProperties:
    torch_properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        defaults = replace(ARCHITECTURES["gfx942"], arch=torch_properties.gcnArchName.split(":")[0])
    else:
        arch = f"sm_{torch_properties.major}{torch_properties.minor}"
        defaults = ARCHITECTURES.get(arch, ARCHITECTURES["sm_89"])
        attributes: dict[str, Any] = {
            name: _get_driver_attribute(index, number) for name, number in _DRIVER_ATTRIBUTES.items()
        }
        peak_bytes_per_us = 2 * attributes.pop("memory_khz") / 1000 * attributes.pop("bus_bits") / 8
        bytes_per_us = peak_bytes_per_us * _ACHIEVABLE_BANDWIDTH_FRACTION or defaults.bytes_per_us
        defaults = replace(defaults, arch=arch, bytes_per_us=bytes_per_us, **attributes)
    return replace(
        defaults,
        name=torch_properties.name,
        index=index,
        sm_count=torch_properties.multi_processor_count,
        threads_per_sm=torch_properties.max_threads_per_multi_processor,
        l2_bytes=torch_properties.L2_cache_size,
        warp_size=torch_properties.warp_size,
    )


def _get_driver_attribute(index: int, attribute: int) -> int:
    value = ctypes.c_int()
    status = ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(value), attribute, index)
    if status:
        raise RuntimeError(f"cuDeviceGetAttribute({attribute}) failed with CUDA error {status}")
    return value.value

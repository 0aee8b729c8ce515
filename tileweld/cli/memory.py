"""Memory limits. Linux overcommits host memory, so an oversized allocation can succeed and then kill the process."""

import contextlib
import re
import sys
from pathlib import Path

import torch


def get_available_host_bytes(root: Path = Path("/")) -> int:
    """Return the minimum of MemAvailable and the limits of this process's cgroups, or sys.maxsize outside Linux."""
    limits = [sys.maxsize]
    with contextlib.suppress(OSError):
        limits += [int(kib) << 10 for kib in re.findall(r"MemAvailable: *(\d+)", (root / "proc/meminfo").read_text())]
        for controller, group in re.findall(r"^\d+:(memory|):/(.*)", (root / "proc/self/cgroup").read_text(), re.M):
            file_name = "memory.limit_in_bytes" if controller else "memory.max"  # cgroup v1 or v2
            for directory in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # "max" means unlimited
                    limits.append(int(Path(root, "sys/fs/cgroup", controller, directory, file_name).read_text()))
    return min(limits)


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch's host allocator and the CUDA runtime raise RuntimeError, so only the message identifies them."""
    pattern = "DefaultCPUAllocator|std::bad_alloc|(CUDA|HIP)( error|]): out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and re.search(pattern, str(error)) is not None

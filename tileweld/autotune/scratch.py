"""Scratch tensors for validation and timing, so that neither touches the user's data or random state."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileweld.hardware.properties import DeviceProperties
from tileweld.planning.layouts import get_flat_storage
from tileweld.planning.plan import Launch, collect_storages
from tileweld.planning.task import Task
from tileweld.runtime.launcher import generate_launcher

_BYTES_PER_SAMPLE = 320 << 20
_MAX_CALLS_PER_SAMPLE = 8


class Scratch:
    """A real, randomly filled tensor for each storage of the meta tensors `views`."""

    def __init__(self, views: Iterable[Tensor], device: DeviceProperties) -> None:
        self._device = device
        self._meta_tensors = {view.untyped_storage(): get_flat_storage(view) for view in views}
        self._tensors = {}
        generator = torch.Generator(device.torch_device).manual_seed(0)
        for storage, flat in self._meta_tensors.items():
            tensor = self._tensors[storage] = torch.empty(flat.shape, dtype=flat.dtype, device=device.torch_device)
            if tensor.is_floating_point():
                tensor.normal_(generator=generator)
            else:
                tensor.fill_(1)  # as a mask, it keeps every element

    def get_tensor(self, view: Tensor) -> Tensor:
        return self._tensors[view.untyped_storage()].as_strided(view.shape, view.stride(), view.storage_offset())

    def make_runner(self, launches: Sequence[Launch]) -> "functools.partial[Any]":
        run = generate_launcher(launches, self._device, list(self._meta_tensors.values()), [])
        return functools.partial(run, *self._tensors.values())

    def repeat_runners(self, runners: Sequence["functools.partial[Any]"], call_count: int) -> list[Callable[[], None]]:
        """Wrap each runner to make `call_count` calls, each on its own copy of the tensors so that L2 is cold."""
        tensor_sets = [list(self._tensors.values())]
        tensor_sets += [[tensor.clone() for tensor in tensor_sets[0]] for _ in range(call_count - 1)]

        def run_on_each_set(run: Callable[..., object]) -> None:
            for tensors in tensor_sets:
                run(*tensors)

        return [functools.partial(run_on_each_set, runner.func) for runner in runners]


def _get_storage_bytes(task: Task) -> int:
    return sum(storage.nbytes() for storage in collect_storages(task.get_views().values()))


def get_calls_per_sample(task: Task) -> int:
    """A sample of one short launch would mostly measure CUDA event overhead, and miss overlap between launches."""
    return min(max(_BYTES_PER_SAMPLE // max(_get_storage_bytes(task), 1), 1), _MAX_CALLS_PER_SAMPLE)


def get_required_bytes(task: Task, device: DeviceProperties) -> int:
    """Return the memory that timing `task` takes: its tensors, a copy of its outputs and the L2 flush buffer."""
    output_bytes = sum(view.nbytes for view in task.get_outputs())
    return get_calls_per_sample(task) * _get_storage_bytes(task) + output_bytes + 2 * device.l2_bytes


def can_allocate(scratch_bytes: int, device: DeviceProperties) -> bool:
    """Return whether `scratch_bytes` is less than half of the free memory."""
    free_bytes = torch.cuda.mem_get_info(device.index)[0]
    if torch.cuda.get_allocator_backend() in ("native", "cudaMallocAsync"):  # a pluggable one has no statistics
        free_bytes += torch.cuda.memory_reserved(device.index) - torch.cuda.memory_allocated(device.index)
    return 2 * scratch_bytes < free_bytes


def can_benchmark(task: Task, device: DeviceProperties) -> bool:
    return can_allocate(get_required_bytes(task, device), device)

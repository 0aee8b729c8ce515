"""Generates a straight-line Python function from a plan, so that a repeated call only allocates, launches and frees.

Triton's `kernel[grid](...)` recomputes the specialization on every call, which takes longer than a small kernel runs.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tileweld.compat import torch_runtime, triton_launcher
from tileweld.compat.torch_runtime import exchange_device, maybe_exchange_device
from tileweld.hardware.properties import DeviceProperties
from tileweld.planning.arguments import TmaDescriptor
from tileweld.planning.layouts import get_flat_storage, is_view
from tileweld.planning.plan import Launch, Plan, Runner, collect_storages
from tileweld.planning.symbolic import SizeTrace, Symbol, get_maximum
from tileweld.runtime import dependent_launch, loader
from tileweld.runtime.compiler import KernelSpecialization, compile_launch


def get_allocator(device: DeviceProperties) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    return torch_runtime.empty_strided_cpu if device.interpreted else torch_runtime.empty_strided_cuda


def generate_launcher(
    launches: Sequence[Launch],
    device: DeviceProperties,
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor | None],
) -> Runner:
    """Return a function that takes real tensors with the layouts of `inputs`, and allocates and returns `outputs`."""
    return generate_binder(launches, device, inputs, outputs, SizeTrace())()


def generate_binder(
    launches: Sequence[Launch],
    device: DeviceProperties,
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor | None],
    trace: SizeTrace,
) -> Callable[..., Any]:
    """Return a function from values of the parameters of `trace` to their launcher, or to None if a guard fails.

    The launcher is a closure over the sizes that it needs, so it computes none when it runs.
    """
    codegen = LauncherCodegen(device, inputs, outputs)
    groups = dependent_launch.group_launches(launches, device)
    last_uses = _find_last_uses(groups)
    for index, group in enumerate(groups):
        # Formatting a call emits its allocations, so all of a group's buffers exist before its first launch.
        calls = [
            codegen.format_launch(launch) if launch.is_triton else codegen.format_torch_call(launch) for launch in group
        ]
        codegen.lines += calls
        codegen.free_temporaries([storage for storage, last_use in last_uses.items() if last_use == index])
    return codegen.build_binder(trace)


def _run_on_device(run: Runner, device_index: int) -> Runner:
    def run_on_device(*tensors: Tensor | None) -> tuple[Any, ...]:
        previous_index = exchange_device(device_index)
        try:
            return run(*tensors)
        finally:
            maybe_exchange_device(previous_index)

    return run_on_device


def _find_last_uses(groups: Sequence[Sequence[Launch]]) -> dict[Any, int]:
    return {
        storage: index for index, group in enumerate(groups) for launch in group for storage in launch.get_storages()
    }


def has_temporaries(plan: Plan, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None]) -> bool:
    storages = collect_storages([*inputs, *outputs])
    return any(launch.get_storages() - storages for launch in plan.launches)


def get_peak_bytes(plan: Plan, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None]) -> int:
    """Return the peak size of the outputs and temporaries that the generated launcher holds."""
    groups = dependent_launch.group_launches(plan.launches, plan.device)
    input_storages, output_storages = collect_storages(inputs), collect_storages(outputs)
    last_uses, peak_bytes = _find_last_uses(groups), 0
    allocated: set[Any] = set()
    for index, group in enumerate(groups):
        allocated.update(*(launch.get_storages() - input_storages for launch in group))
        peak_bytes = get_maximum(peak_bytes, sum(storage.nbytes() for storage in allocated))
        allocated = {storage for storage in allocated if last_uses[storage] > index or storage in output_storages}
    return peak_bytes


class LauncherCodegen:
    """Emits lines such as `t2 = empty((8, 768), (768, 1), c0)`, `p2 = t2.data_ptr()` and `c1(8, 1, 1, ...)`.

    `tN` is `self.tensors[N]`: the inputs, then the outputs, then the temporaries. `cN` is a constant, and `vN`
    is a Symbol.
    """

    def __init__(
        self, device: DeviceProperties, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None]
    ) -> None:
        self.device, self.inputs, self.outputs = device, inputs, outputs
        self.namespace: dict[str, Any] = {"empty": get_allocator(device), "stream": 0}
        self.lines: list[str] = []
        if not device.interpreted:
            self.lines.append(f"stream = {self.add_constant(torch_runtime.get_raw_stream_getter())}({device.index})")
        self.tensors = [*inputs, *outputs]
        indexed = reversed(list(enumerate(self.tensors)))  # an output that aliases an input gets the input's index
        self.tensor_indices = {view.untyped_storage(): index for index, view in indexed if view is not None}
        self.defined_indices: set[int] = set()

    def add_constant(self, value: Any) -> str:
        """Make `value` a global of the generated function, and return its name."""
        name = f"c{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def locate_view(self, view: Tensor) -> tuple[int, Any]:
        """Return the index of the tensor that holds `view`, and the offset in bytes. The first use allocates it."""
        storage = view.untyped_storage()
        if storage not in self.tensor_indices:
            self.tensor_indices[storage] = len(self.tensors)
            self.tensors.append(get_flat_storage(view))
        index = self.tensor_indices[storage]
        base = self.tensors[index]
        assert base is not None
        if index not in self.defined_indices:
            self.defined_indices.add(index)
            if index >= len(self.inputs):
                dtype = self.add_constant(base.dtype)
                self.lines.append(f"t{index} = empty({tuple(base.shape)}, {base.stride()}, {dtype})")
            self.lines.append(f"p{index} = t{index}.data_ptr()")
        return index, view.storage_offset() * view.itemsize - base.storage_offset() * base.itemsize

    def format_address(self, view: Tensor) -> str:
        index, offset = self.locate_view(view)
        return f"p{index} + {offset!r}" if isinstance(offset, Symbol) or offset else f"p{index}"

    def format_tensor(self, view: Tensor | None) -> str:
        if view is None:
            return "None"
        index, offset = self.locate_view(view)
        reinterpret = self.add_constant(torch_runtime.reinterpret_tensor)
        return f"{reinterpret}(t{index}, {tuple(view.shape)}, {view.stride()}, {offset // view.itemsize!r})"

    def format_arguments(self, specialization: KernelSpecialization, kernel: Any) -> Iterator[str]:
        descriptor_formats = iter(kernel.descriptor_formats)
        for value in specialization.runtime_arguments:
            if isinstance(value, TmaDescriptor):
                assert self.device.index is not None
                sizes = (*value.view.shape, *value.view.stride())
                encoder = loader.make_descriptor_encoder(sizes, next(descriptor_formats), self.device.index)
                symbols = "".join(f", {size!r}" for size in sizes if isinstance(size, Symbol))
                yield f"{self.add_constant(encoder)}({self.format_address(value.view)}{symbols})"
                yield from map(repr, sizes)
            elif is_view(value):
                yield self.format_address(value)
            elif isinstance(value, Symbol) and isinstance(value.hint, float):
                yield f"{self.add_constant(loader.encode_scalar)}({value!r})"
            elif isinstance(value, Symbol):
                yield repr(value)
            else:
                yield str(loader.encode_scalar(value))

    def format_launch(self, launch: Launch) -> str:
        specialization = KernelSpecialization(launch)
        if self.device.interpreted:
            from tileweld.runtime.interpreter import InterpretedKernel

            kernel = InterpretedKernel(launch.kernel, specialization)
        else:
            kernel = compile_launch(launch, self.device, specialization)
        run, flags = (kernel.run, ()) if self.device.interpreted else triton_launcher.get_launch_function(kernel)
        arguments = [
            *map(repr, launch.grid),
            "stream",
            self.add_constant(kernel.function),
            *map(repr, flags),
            self.add_constant(kernel.packed_metadata),
            "None, None, None",  # launch metadata, enter hook, exit hook
            *self.format_arguments(specialization, kernel),
        ]
        return f"{self.add_constant(run)}({', '.join(arguments)})"

    def format_torch_call(self, launch: Launch) -> str:
        arguments = ", ".join(map(self.format_tensor, launch.arguments))
        return f"{self.add_constant(launch.kernel.fn)}({arguments})"

    def free_temporaries(self, storages: list[Any]) -> None:
        indices = [self.tensor_indices[storage] for storage in storages]
        self.lines += [f"del t{index}" for index in indices if index >= len(self.inputs) + len(self.outputs)]

    def build_binder(self, trace: SizeTrace) -> Callable[..., Any]:
        parameters = ", ".join(f"t{index}" for index in range(len(self.inputs)))
        results = [
            "None" if view is None else f"t{self.tensor_indices[view.untyped_storage()]}" for view in self.outputs
        ]
        body = [*self.lines, f"return ({''.join(f'{result}, ' for result in results)})"]
        launcher = "run"
        if self.device.index is not None and torch.cuda.device_count() != 1:
            launcher = f"{self.add_constant(_run_on_device)}(run, {self.device.index})"
        lines = [f"def run({parameters}):", *(f"    {line}" for line in body), f"return {launcher}"]
        exec(trace.format_function("bind", lines), self.namespace)
        return self.namespace["bind"]

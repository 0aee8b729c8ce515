"""Runs operators on meta tensors as on an H100, and records what the driver would receive instead of launching it."""

import functools
import itertools
from dataclasses import replace
from types import SimpleNamespace

import torch

from tests.offline import get_grad_input_names
from tileweld.autotune import search
from tileweld.compat import torch_runtime, triton_launcher
from tileweld.dispatch import bucket_planner, buckets, operator_plans, runner
from tileweld.dispatch.operator import Operator
from tileweld.hardware.properties import ARCHITECTURES, DeviceProperties
from tileweld.planning.plan import Choice, Plan
from tileweld.runtime import compiler, launcher

H100 = replace(ARCHITECTURES["sm_90"], index=0)
_ADDRESS_STEP = 2**44


class FakeBuffer:
    def __init__(self, index):
        self.address = (index + 1) * _ADDRESS_STEP

    def data_ptr(self):
        return self.address


class FakeGpu:
    """`trace_runner` returns the allocations and launches of a runner. A kernel is its compilation key."""

    def __init__(self, monkeypatch):
        self._events, self._buffer_indices = [], itertools.count()
        self._configs, self.plan_count = {}, 0
        monkeypatch.setattr(search, "make_plan", self._make_plan)
        for module in (bucket_planner, runner):
            monkeypatch.setattr(module, "get_device_properties", lambda device: H100)
        monkeypatch.setattr(DeviceProperties, "is_capturing", False)
        monkeypatch.setattr(Operator, "check_environment", lambda call: None)
        monkeypatch.setattr(launcher, "compile_launch", self._compile_launch)
        monkeypatch.setattr(launcher, "get_allocator", lambda device: self._allocate)
        monkeypatch.setattr(torch_runtime, "get_raw_stream_getter", lambda: lambda index: 0)
        monkeypatch.setattr(torch_runtime, "reinterpret_tensor", lambda buffer, *view: (buffer.address, *view))
        monkeypatch.setattr(triton_launcher, "get_launch_function", lambda kernel: (self._record, ()))
        monkeypatch.setattr(triton_launcher, "make_tensor_map_encoder", lambda _: lambda *descriptor: descriptor)
        monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr("tileweld.kernels.gemm.cublas.cublas", self._record)

    def _make_plan(self, device, build_plan, neighbors=()):
        self.plan_count += 1
        build_plan(plan := Plan(device, self._select_config))
        return plan

    def _select_config(self, task, device):
        """Like the user's cache, keep the first choice for each tuning key."""
        key = device.max_workspace_bytes, task.get_tuning_key(), *task.get_candidates(device)
        if key not in self._configs:
            self._configs[key] = task.rank_configs(device)[0]
        return Choice(task, self._configs[key], "cache")

    def _compile_launch(self, launch, device, specialization):
        key = repr(compiler._get_compilation_key(launch, device, specialization))
        return SimpleNamespace(function=key, packed_metadata=None, descriptor_formats=itertools.repeat(None))

    def _record(self, *arguments):
        self._events.append(arguments)

    def _allocate(self, *layout):
        self._record(*layout)
        return FakeBuffer(next(self._buffer_indices))

    def trace_runner(self, run, input_count):
        self._events, self._buffer_indices = [], itertools.count(input_count)
        outputs = run(*map(FakeBuffer, range(input_count)))
        return [*self._events, [output.address for output in outputs]]


def list_passes(call):
    """Return (bucket key, function from a key or None to a runner, input count) for inference, forward and backward."""
    inputs, outputs = call.get_tensors(), call.allocate_outputs(True)
    layout_call = call.with_tensors(operator_plans.get_layouts(inputs))
    tensors = *outputs[: call.num_outputs], *inputs, *outputs[call.num_outputs - call.num_saved_outputs :]

    def describe_pass(name, views, function, *arguments):
        layouts = operator_plans.get_layouts(views)
        signature = *call.get_options(), *(layout and (len(layout.shape), *layout[2:]) for layout in layouts)
        sizes = tuple(size for layout in layouts if layout for size in (*layout.shape, *layout.strides))
        key = buckets.get_bucket_key((call.name, name), (signature, sizes), views[0].shape)
        return key, functools.partial(function, layout_call, *arguments), len(views)

    return [
        describe_pass("inference", inputs, operator_plans.plan_forward, None, False),
        describe_pass("forward", inputs, operator_plans.plan_forward, None, True),
        describe_pass("backward", tensors, operator_plans.plan_backward, tensors, get_grad_input_names(call)),
    ]

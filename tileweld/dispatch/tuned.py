"""`tuned`: autotuning, caching and launching for a user's Triton kernel."""

import functools
import inspect
import itertools
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from tileweld import settings
from tileweld.dispatch.key import get_dispatch_key
from tileweld.hardware.properties import DeviceProperties
from tileweld.planning.layouts import get_element_span, to_meta_tensor
from tileweld.planning.plan_cache import make_plan_cache
from tileweld.planning.task import Config, Task
from tileweld.sizes import next_power_of_two

if TYPE_CHECKING:
    from tileweld.planning.plan import Plan

type Arguments = dict[str, Any]
_LAUNCH_OPTIONS = ("num_warps", "num_stages", "maxnreg")


class TunedKernel:
    """Takes the kernel's arguments, except those in `space`. See `tuned`."""

    def __init__(
        self,
        kernel: Any,
        space: Mapping[str, Sequence[Any]],
        grid: Callable[[Arguments], int | tuple[int, ...]],
        writes: Sequence[str],
        sizes: Sequence[str],
        estimate: Callable[[Arguments], float] | None,
    ) -> None:
        tuned_names = [name for name in space if name not in _LAUNCH_OPTIONS]
        for argument, names in (("space", tuned_names), ("writes", writes), ("sizes", sizes)):
            if unknown_names := [name for name in names if name not in kernel.arg_names]:
                raise ValueError(f"{argument} names {unknown_names}, which are not parameters of {kernel.fn.__name__}")
        if not writes:
            raise ValueError(f"writes must name at least one output of {kernel.fn.__name__}")
        if empty_names := [name for name, values in space.items() if not values]:
            raise ValueError(f"space has no values for {empty_names}")
        self.kernel, self.grid, self.writes, self.sizes, self.estimate = kernel, grid, tuple(writes), sizes, estimate
        config_type = namedtuple("config", list(space))  # type: ignore[misc]
        self.configs = [config_type(*values) for values in itertools.product(*space.values())]
        parameters = inspect.signature(kernel.fn).parameters.values()
        self._signature = inspect.Signature([parameter for parameter in parameters if parameter.name not in space])
        self._runners = make_plan_cache()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs or len(args) != len(self._signature.parameters):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        # 0.0 equals -0.0, so zeros are compared as strings.
        options = tuple(Tensor if isinstance(arg, Tensor) else (type(arg), arg or str(arg)) for arg in args)
        key = get_dispatch_key(tensors, options, uses_gemm=False)
        if (run := self._runners.get(key)) is None:
            run = self._make_runner(key, args, tensors)
            if key is not None:
                self._runners.insert(key, run)
        run(*tensors)

    def _make_runner(self, key: Any, args: tuple[Any, ...], tensors: Sequence[Tensor]) -> Callable[..., Any]:
        from tileweld.dispatch import runner  # imports Triton

        name, device_type = self.kernel.fn.__name__, "cpu" if settings.is_interpreting() else "cuda"
        devices = sorted({str(tensor.device) for tensor in tensors})
        if len(devices) != 1 or tensors[0].device.type != device_type:
            raise ValueError(f"{name} needs all its tensors on one {device_type} device, but they are on {devices}")
        if key is None and all(tensor.numel() for tensor in tensors):
            raise TypeError(f"{name} does not support tensor subclasses, torch.func, tracing or dispatch modes")
        python_args = (arg.item() if isinstance(arg, np.generic) else arg for arg in args)
        task = _TunedKernelTask(self, dict(zip(self._signature.parameters, python_args, strict=True)))
        arg_template = [Tensor if isinstance(arg, Tensor) else arg for arg in args]

        def replan(*later_tensors: Tensor) -> Callable[..., Any]:
            """Plan from a later call's tensors. Keeping `task` would keep this call's tensors alive."""
            tensor_iterator = iter(later_tensors)
            return self._make_runner(
                key, tuple(next(tensor_iterator) if arg is Tensor else arg for arg in arg_template), later_tensors
            )

        inputs = list(task.get_views().values())
        request = runner.PlanRequest(name, lambda plan: plan.add_task(task), inputs, [])
        return runner.make_runner(request, tensors[0].device, replan)


class _TunedKernelTask(Task):
    """One call of a `TunedKernel`."""

    def __init__(self, tuned_kernel: TunedKernel, arguments: Arguments) -> None:
        self.tuned_kernel = tuned_kernel
        self.output_names, self.stored_name = tuned_kernel.writes, tuned_kernel.kernel.fn.__name__  # type: ignore[misc]
        self.quick_trial_count = Task.quick_trial_count if tuned_kernel.estimate else None  # type: ignore[misc]
        self.arguments: Arguments = {
            name: to_meta_tensor(arg) if isinstance(arg, Tensor) else arg for name, arg in arguments.items()
        }
        self._real_tensors = {view: arguments[name] for name, view in self.get_views().items()}

    def iterate_fields(self) -> Iterator[tuple[str, Any]]:
        """Omit runtime integers, so that they enter the tuning key only through the buckets of `sizes`."""
        annotations = self.tuned_kernel.kernel.fn.__annotations__
        for name, value in self.arguments.items():
            if type(value) is not int or "constexpr" in str(annotations.get(name)):
                yield name, value

    def initialize_scratch(self, real: Callable[[Tensor], Tensor]) -> None:
        """Copy the caller's tensors, since random values may be unsafe for an unknown kernel."""
        for view, values in self._real_tensors.items():
            span = (get_element_span(view),), (1,)
            real(view).as_strided(*span).copy_(values.as_strided(*span))

    def get_kernels(self) -> tuple[Any, ...]:
        return (self.tuned_kernel.kernel,)

    def get_buckets(self) -> tuple[int, ...]:
        return tuple(next_power_of_two(self.arguments[name]) for name in self.tuned_kernel.sizes)

    def get_candidates(self, device: DeviceProperties) -> list[Config]:
        return self.tuned_kernel.configs

    def estimate_time(self, device: DeviceProperties, config: Config) -> float:
        return self.tuned_kernel.estimate(self.arguments | config._asdict()) if self.tuned_kernel.estimate else 0

    def add_launches(self, plan: "Plan", config: Config) -> None:
        arguments = self.arguments | config._asdict()
        plan.add_launch(self.tuned_kernel.kernel, self.tuned_kernel.grid(arguments), **arguments)


def tuned(
    *,
    space: Mapping[str, Sequence[Any]],
    grid: Callable[[Arguments], int | tuple[int, ...]],
    writes: Sequence[str],
    sizes: Sequence[str] = (),
    estimate: Callable[[Arguments], float] | None = None,
) -> Callable[[Any], TunedKernel]:
    """Decorate a `@triton.jit` kernel, so that it is autotuned, cached and launched like Tileweld's kernels.

    `space` gives the values to try for constants, `num_warps`, `num_stages` and `maxnreg`. `grid` and the optional
    `estimate` (lower is better) take all arguments and tuned values by name. `writes` names the outputs, which are
    compared between configurations. One configuration is cached per power of two of each integer argument in `sizes`.
    """
    return functools.partial(TunedKernel, space=space, grid=grid, writes=writes, sizes=sizes, estimate=estimate)

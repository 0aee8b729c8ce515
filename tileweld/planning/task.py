"""A task: a unit of device work with a search space of configurations."""

import functools
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from tileweld.hardware.properties import DeviceProperties
from tileweld.planning.layouts import classify_layout, get_distinct_bytes, is_view

Config = Any  # a NamedTuple


class Task(ABC):
    """Subclasses are dataclasses whose fields are meta tensors and options. Both are part of the tuning key."""

    stored_name: ClassVar[str]  # the first word of its tuning key; tuning files and tables contain it
    output_names: ClassVar[tuple[str, ...]]  # the output fields, by dotted name or by its last part
    is_composite: ClassVar[bool] = False  # see autotune/composite.py
    quick_trial_count: ClassVar[int | None] = 8  # the best-ranked candidates that "quick" mode times; None for all

    @abstractmethod
    def get_kernels(self) -> Iterable[Any]:
        """Return the JIT functions that a configuration applies to, or their source text if they are in Gluon.

        A cached choice expires when they, or the functions that they call, change.
        """

    @abstractmethod
    def get_buckets(self) -> tuple[int, ...]:
        """Return the sizes, rounded so that similar problems share one choice."""

    @abstractmethod
    def get_candidates(self, device: DeviceProperties) -> Iterable[Config]:
        """Return configurations that are valid for every problem with this tuning key."""

    @abstractmethod
    def estimate_time(self, device: DeviceProperties, config: Config) -> float:
        """Return the cost model's microseconds, or infinity if `config` does not fit or cannot win at this size."""

    @abstractmethod
    def add_launches(self, plan: Any, config: Config) -> None:
        """Add the launches of `config` to `plan`, a `Plan`."""

    def get_flops(self) -> float:
        """Return the GEMM FLOPs. Other arithmetic is never the bottleneck."""
        return 0

    def get_compute_dtype(self) -> torch.dtype:
        return next(iter(self.get_views().values())).dtype

    def get_unread_bytes(self) -> float:
        """Return the input bytes that the task does not need to read."""
        return 0

    def get_min_bytes(self) -> float:
        return self._view_bytes - self.get_unread_bytes()

    def is_portable(self, config: Config) -> bool:
        """Return False if `config` uses Triton features that change between versions, such as Gluon."""
        return True

    def get_workspace_bytes(self, device: DeviceProperties, config: Config) -> int:
        """Return the size of the temporaries that `config` needs and another configuration would not."""
        return 0

    def fits_workspace(self, device: DeviceProperties, config: Config) -> bool:
        limit = device.max_workspace_bytes
        return limit == math.inf or self.get_workspace_bytes(device, config) <= limit

    def initialize_scratch(self, get_tensor: Callable[[Tensor], Tensor]) -> None:  # noqa: B027
        """Overwrite scratch inputs for which random values are invalid. `get_tensor` maps a view to its scratch."""

    def get_views(self) -> dict[str, Tensor]:
        return dict(self._views)

    def get_outputs(self) -> list[Tensor]:
        return [view for name, view in self.get_views().items() if self._is_output(name)]

    def get_inputs(self) -> list[Tensor]:
        return [view for name, view in self.get_views().items() if not self._is_output(name)]

    def iterate_fields(self) -> Iterator[tuple[str, Any]]:
        """Yield the (dotted name, value) pairs from which the views and the tuning key are derived."""
        for name in self.__dataclass_fields__:  # type: ignore[attr-defined]
            yield from _flatten_field(name, getattr(self, name))

    def get_tuning_key(self) -> str:
        """Return the stored name, the buckets and the fields: `Softmax 1x4096x1024 input=bfloat16:row ... causal`."""
        parts = [self.stored_name, "x".join(map(str, self.get_buckets()))]
        for name, value in self.iterate_fields():
            if is_view(value):
                parts.append(f"{name}={str(value.dtype).removeprefix('torch.')}:{classify_layout(value)}")
            elif value is True or isinstance(value, float):
                parts.append(name)
            elif value is not None and value is not False:
                parts.append(f"{name}={getattr(value, '__name__', value)}")
        return " ".join(parts)

    def get_source_hash(self) -> str:
        return _hash_sources(tuple(getattr(kernel, "cache_key", kernel) for kernel in self.get_kernels()))

    def rank_configs(self, device: DeviceProperties) -> list[Config]:
        """Return the candidates with a finite estimate, fastest first."""
        configs = (config for config in self.get_candidates(device) if self.fits_workspace(device, config))
        estimates = [(self.estimate_time(device, config), config) for config in configs]
        return [config for cost, config in sorted(estimates, key=lambda pair: pair[0]) if cost < math.inf]

    # Tasks are immutable, and the cost model reads these once per candidate.
    @functools.cached_property
    def _views(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.iterate_fields() if is_view(value)}

    @functools.cached_property
    def _view_bytes(self) -> int:
        return sum(map(get_distinct_bytes, self._views.values()))

    def _is_output(self, path: str) -> bool:
        return path in self.output_names or path.rpartition(".")[2] in self.output_names


def _flatten_field(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple) or hasattr(value, "_asdict"):
        for part, item in value._asdict().items() if hasattr(value, "_asdict") else enumerate(value):
            yield from _flatten_field(f"{name}.{part}", item)
    else:
        yield name, value


@functools.cache
def _hash_sources(parts: tuple[str, ...]) -> str:
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:12]


def serialize_config(config: Config) -> dict[str, Any]:
    """Return `config` as JSON values. A user's search space may hold dtypes, tuples or functions, which use `repr`."""
    json_types = bool, int, float, str, type(None)
    fields = {name: value if isinstance(value, json_types) else repr(value) for name, value in config._asdict().items()}
    # Configuration classes of one task may have the same fields, so a class can name itself.
    return {"kernel": config.stored_name} | fields if hasattr(config, "stored_name") else fields

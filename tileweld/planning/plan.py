"""A plan: the kernel launches of one call, described on meta tensors before any data is accessed.

Views of meta tensors cost nothing at run time. A newly allocated meta tensor becomes a temporary buffer that lives from
the first launch that uses it to the last.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from tileweld.hardware.properties import DeviceProperties
from tileweld.planning.arguments import DynamicInt, TmaDescriptor
from tileweld.planning.layouts import get_distinct_bytes, get_view_key, is_view
from tileweld.planning.task import Config, Task

type Runner = Callable[..., tuple[Any, ...]]  # executes a plan: takes its real inputs and returns its outputs
type ConfigSelector = Callable[[Task, DeviceProperties], Choice]

# Kernel parameters that `Plan.add_launch` supplies
USE_PDL = "USE_PDL"
WAIT_AT_ENTRY = "wait_at_entry"


class Choice(NamedTuple):
    """The configuration that was selected for a task."""

    task: Task
    config: Config
    source: str  # "cache", "table", "neighbor", "sweep" or "cost model"
    is_provisional: bool = False  # graph capture or a lack of memory prevented timing or validating a better one


class TorchCall(NamedTuple):
    """A function of real tensors that calls PyTorch. Like a Triton kernel, it has the attribute `fn`."""

    fn: Callable[..., None]


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]  # one per kernel parameter
    options: dict[str, Any]  # for Triton's compiler
    choice: Choice | None  # of the innermost task that added this launch
    read_only: frozenset[Any] = frozenset()  # storages; the launch may write any other

    @property
    def is_triton(self) -> bool:
        return not isinstance(self.kernel, TorchCall)

    def get_views(self) -> Iterator[Tensor]:
        return _iterate_views(self.arguments)

    def get_storages(self) -> frozenset[Any]:
        return collect_storages(self.get_views())

    def get_accessed_bytes(self) -> int:
        return sum(map(get_distinct_bytes, self.get_views()))

    def is_independent_of(self, other: "Launch") -> bool:
        """Return whether neither launch writes a storage that the other accesses."""
        return self.get_storages() & other.get_storages() <= self.read_only & other.read_only


def collect_storages(views: Iterable[Tensor | None]) -> frozenset[Any]:
    return frozenset(view.untyped_storage() for view in views if view is not None)


def _iterate_views(argument: Any) -> Iterator[Tensor]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from _iterate_views(item)
    elif isinstance(argument, TmaDescriptor):
        yield argument.view
    elif is_view(argument):
        yield argument


@dataclass
class Plan:
    device: DeviceProperties
    select_config: ConfigSelector
    launches: list[Launch] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    steps: list[Choice] = field(default_factory=list)  # the choices of the outermost non-composite tasks
    _choice_stack: list[Choice] = field(default_factory=list)
    _copies: dict[Any, list[tuple[Any, Tensor]]] = field(default_factory=dict)  # by the original's storage

    def add_task(self, task: Task) -> None:
        """Select a configuration for `task`, and add its launches."""
        self.add_choice(self.select_config(task, self.device))

    def add_choice(self, choice: Choice) -> None:
        if not choice.task.is_composite and all(outer.task.is_composite for outer in self._choice_stack):
            self.steps.append(choice)
        self.choices.append(choice)
        self._choice_stack.append(choice)
        choice.task.add_launches(self, choice.config)
        self._choice_stack.pop()

    def add_launch(self, kernel: Any, grid: int | tuple[int, ...], /, *arguments: Any, **keywords: Any) -> None:
        """Add a launch. `keywords` are the kernel's remaining parameters, and compiler options such as `num_warps`.

        If its `USE_PDL` parameter is true, a kernel is started by programmatic dependent launch, and must wait for the
        previous kernel itself. For `wait_at_entry`, see runtime/dependent_launch.py.
        """
        options = {"enable_fp_fusion": True}
        if USE_PDL in kernel.arg_names:
            if WAIT_AT_ENTRY in kernel.arg_names:
                keywords[WAIT_AT_ENTRY] = DynamicInt(1)
            keywords[USE_PDL] = self.device.is_hopper
            if self.device.is_hopper:
                options["launch_pdl"] = True
        arguments += tuple(keywords.pop(name) for name in kernel.arg_names[len(arguments) :])
        options |= {name: value for name, value in keywords.items() if value is not None}
        x, y, z = (*(grid if isinstance(grid, tuple) else (grid,)), 1, 1)[:3]
        choice = self._choice_stack[-1] if self._choice_stack else None
        read_only: frozenset[Any] = frozenset()
        if choice:
            read_only = collect_storages(choice.task.get_inputs()) - collect_storages(choice.task.get_outputs())
        self._append_launch(Launch(kernel, (x, y, z), arguments, options, choice, read_only))

    def declare_read_only(self, views: Iterable[Tensor]) -> None:
        """Set the views that the last launch only reads. The default is its task's inputs."""
        self.launches[-1] = self.launches[-1]._replace(read_only=collect_storages(views))

    def add_torch_call(self, function: Callable[..., None], *views: Tensor | None) -> None:
        self._append_launch(Launch(TorchCall(function), (1, 1, 1), views, {}, self._choice_stack[-1]))

    def get_shared_copy(self, original: Tensor, kind: Hashable, make_copy: Callable[[], Tensor]) -> Tensor:
        """Return `make_copy()`, memoized by `original` and `kind` until a launch writes the storage of `original`."""
        storage, key = original.untyped_storage(), (get_view_key(original), kind)
        for other_key, copy in self._copies.get(storage, ()):  # a key with symbols is not hashable
            if other_key == key:
                return copy
        copy = make_copy()
        self._copies.setdefault(storage, []).append((key, copy))
        return copy

    def _append_launch(self, launch: Launch) -> None:
        self.launches.append(launch)
        for storage in launch.get_storages() - launch.read_only:
            self._copies.pop(storage, None)

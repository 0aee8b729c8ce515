"""A task whose configurations are fusion strategies, such as one fused kernel or two separate ones."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tileweld.autotune.cost_model import HOST_US
from tileweld.hardware.properties import DeviceProperties
from tileweld.planning.plan import Choice, Plan
from tileweld.planning.task import Task


class FusionStrategy(NamedTuple):
    plan: str  # a key of the task's `get_strategies()`


class _NoCandidateError(Exception):
    pass


def _select_best_estimated(task: Task, device: DeviceProperties) -> Choice:
    if not (configs := task.rank_configs(device)):
        raise _NoCandidateError
    return Choice(task, configs[0], "cost model")


class CompositeTask(Task):
    is_composite = True

    @abstractmethod
    def get_strategies(self) -> Mapping[str, Callable[[Plan], None]]:
        """Return, by stored name, functions that each add subtasks to a plan. Subtasks are tuned separately."""

    def get_candidates(self, device: DeviceProperties) -> list[FusionStrategy]:
        return [FusionStrategy(name) for name in self.get_strategies()]

    def add_launches(self, plan: Plan, config: FusionStrategy) -> None:
        self.get_strategies()[config.plan](plan)

    def estimate_time(self, device: DeviceProperties, config: FusionStrategy) -> float:
        plan = Plan(device, _select_best_estimated)
        try:
            self.add_launches(plan, config)
        except _NoCandidateError:
            return math.inf
        return sum(HOST_US + step.task.estimate_time(device, step.config) for step in plan.steps)

    def add_to(self, plan: Plan) -> None:
        """Like `plan.add_task`, but skip the search if there is only one strategy."""
        strategies = self.get_candidates(plan.device)
        if len(strategies) == 1:
            self.add_launches(plan, strategies[0])
        else:
            plan.add_task(self)

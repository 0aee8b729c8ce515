"""Reuses the configuration of an adjacent bucket, whose kernel is already compiled, instead of tuning a new one."""

from collections.abc import Sequence
from typing import NamedTuple

from tileweld.hardware.properties import DeviceProperties
from tileweld.planning.plan import Choice
from tileweld.planning.task import Config, Task

_MAX_ESTIMATE_RATIO = 1.1  # to the cost model's best configuration


class Neighbor(NamedTuple):
    """An earlier choice, without its task's tensors."""

    key_fields: tuple[str, ...]  # the tuning key without the buckets
    buckets: tuple[int, ...]
    config: Config
    # False for a call with a similar row count, whose task is adjacent only if it belongs to a layer of another width
    serves_adjacent_buckets: bool = True


def make_neighbor(choice: Choice) -> Neighbor:
    return Neighbor(_get_key_fields(choice.task), choice.task.get_buckets(), choice.config)


def _get_key_fields(task: Task) -> tuple[str, ...]:
    name, _, *fields = task.get_tuning_key().split()
    return name, *fields


def select_from_neighbors(task: Task, device: DeviceProperties, neighbors: Sequence[Neighbor]) -> Choice | None:
    """Return the choice of the task's own bucket, or else that of an adjacent one if it is estimated to be close."""
    key_fields, buckets = _get_key_fields(task), task.get_buckets()
    neighbors = [other for other in neighbors if other.key_fields == key_fields and _can_serve(other, buckets)]
    if not neighbors or not (ranked := task.rank_configs(device)):
        return None
    max_estimate = _MAX_ESTIMATE_RATIO * task.estimate_time(device, ranked[0])
    own_neighbors = [other for other in neighbors if other.buckets == buckets]
    # Named tuples of different classes can be equal.
    configs = {(type(other.config), other.config) for other in own_neighbors or neighbors}
    config = next((config for config in ranked if (type(config), config) in configs), None)
    is_accepted = config is not None and (own_neighbors or task.estimate_time(device, config) <= max_estimate)
    return Choice(task, config, "neighbor") if is_accepted else None


def _can_serve(neighbor: Neighbor, buckets: tuple[int, ...]) -> bool:
    """Buckets are adjacent if one of them differs, by at most a factor of two."""
    differences = [pair for pair in zip(buckets, neighbor.buckets, strict=True) if pair[0] != pair[1]]
    is_adjacent = len(differences) == 1 and max(differences[0]) <= 2 * min(differences[0])
    return not differences or (is_adjacent and neighbor.serves_adjacent_buckets)

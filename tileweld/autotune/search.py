"""Selects each task's configuration from the cache, the table, an adjacent bucket, a sweep or the cost model."""

import functools
import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tileweld import settings
from tileweld.autotune import cache, requests, scratch, sweep
from tileweld.autotune.cost_model import HOST_US
from tileweld.autotune.neighbors import Neighbor, select_from_neighbors
from tileweld.autotune.progress import report_progress
from tileweld.autotune.sweep import Trial, filter_valid_trials
from tileweld.compat.triton_version import get_triton_version, is_validated_triton
from tileweld.hardware.properties import DeviceProperties
from tileweld.planning.plan import Choice, ConfigSelector, Launch, Plan
from tileweld.planning.task import Config, Task, serialize_config
from tileweld.runtime import prefetch
from tileweld.runtime.compiler import compile_in_parallel

_TIE_RATIO = 1.01  # smaller differences in time are noise, so the cost model's order breaks the tie
_TORCH_CALL_COST = 3  # host time of a PyTorch call, in Triton launches

_search_lock = threading.RLock()
# By (device, tuning key, configuration): whether it compiled, fits and passed any validation that it needs
_usability: dict[tuple[DeviceProperties, str, Config], bool] = {}


class CandidateWarning(UserWarning):
    """A configuration raised or computed a wrong result, and is not used."""


def select_by_cost_model(task: Task, device: DeviceProperties) -> Choice:
    return Choice(task, task.rank_configs(device)[0], "cost model")


def make_plan(device: DeviceProperties, build: Callable[[Plan], None], neighbors: Sequence[Neighbor] = ()) -> Plan:
    """Plan a call. A first pass collects every launch that selection may need, so that all compile in parallel."""
    pending_launches: list[Launch] = []
    will_benchmark = False

    def collect_launches(task: Task, device: DeviceProperties) -> Choice:
        """Return the likely choice, without compiling or timing."""
        nonlocal will_benchmark
        stored = _lookup_choice(task, device, neighbors)
        mode = requested_mode = "off" if stored else _get_effective_mode(device)
        if mode != "off" and not _can_measure(task, device):
            mode, stored = "off", _lookup_table_choice(task, device)
        will_benchmark |= mode != "off" and device.index is not None
        choices = (
            [stored]
            if stored
            else [Choice(task, config, "cost model") for config in select_candidates(task, device, mode)]
        )
        is_usable = _usability.get((device, task.get_tuning_key(), choices[0].config)) and not _is_excluded(choices[0])
        if requested_mode != "off" or not is_usable:
            if any(map(_needs_validation, choices)):  # even planning those can raise, which `select_config` handles
                choices = [Choice(task, _get_best_portable_config(task, device), "cost model")]
            for choice in choices:
                pending_launches.extend(_plan_choice(choice, device, collect_launches).launches)
        return choices[0]

    plan = Plan(device, select_by_cost_model if device.interpreted else collect_launches)
    build(plan)
    if pending_launches:
        with _search_lock, report_progress():
            launches = [launch for launch in (*pending_launches, *plan.launches) if launch.is_triton]
            if will_benchmark:  # timing would have to wait for prefetched kernels
                compile_in_parallel(launches, device, lambda: sweep.preload_validation_kernels(device))
            else:
                compile_in_parallel(launches, device, lambda: None, prefetch.pop_job)
            plan = Plan(device, functools.partial(select_config, neighbors=neighbors))
            build(plan)
    return plan


def predict_plan(device: DeviceProperties, build: Callable[[Plan], None]) -> Plan:
    """Plan a call without compiling or timing. A choice is provisional if a sweep or a neighbor would replace it."""

    def predict_choice(task: Task, device: DeviceProperties) -> Choice:
        is_tuned = _get_effective_mode(device) != "off"
        return lookup_config(task, device) or select_by_cost_model(task, device)._replace(is_provisional=is_tuned)

    build(plan := Plan(device, predict_choice))
    return plan


def select_config(task: Task, device: DeviceProperties, neighbors: Sequence[Neighbor] = ()) -> Choice:
    """Return the most preferred usable choice. It is provisional if a better one could not be validated or timed."""
    is_provisional = False
    for choice in _iterate_choices(task, device, neighbors):
        if (is_usable := _check_usability(choice, device, neighbors)) is None:
            is_provisional = True
        elif is_usable:
            return choice._replace(is_provisional=is_provisional or choice.is_provisional)
    raise _make_no_candidate_error(task, device)


def _make_no_candidate_error(task: Task, device: DeviceProperties) -> RuntimeError:
    return RuntimeError(f"no configuration of {task.get_tuning_key()} fits {cache.get_gpu_key(device)}")


def _iterate_choices(task: Task, device: DeviceProperties, neighbors: Sequence[Neighbor]) -> Iterator[Choice]:
    """Yield choices in order of preference. The sweep runs only if no stored choice is accepted."""
    if stored := _lookup_choice(task, device, neighbors):
        yield stored
    mode = _get_effective_mode(device)
    if mode != "off":
        if winner := _run_sweep(task, device, mode, neighbors):
            yield winner
        if table_choice := _lookup_table_choice(task, device):
            yield table_choice._replace(is_provisional=True)
    for config in task.rank_configs(device):
        yield Choice(task, config, "cost model", is_provisional=mode != "off")


def _plan_choice(choice: Choice, device: DeviceProperties, selector: ConfigSelector) -> Plan:
    plan = Plan(device, selector)
    plan.add_choice(choice)
    return plan


def get_cache_key(task: Task, device: DeviceProperties) -> cache.Key:
    return cache.get_gpu_key(device), get_triton_version(), task.get_tuning_key(), task.get_source_hash()


def _lookup_choice(task: Task, device: DeviceProperties, neighbors: Sequence[Neighbor]) -> Choice | None:
    """Return a choice that needs no sweep. A neighbor's depends on earlier calls, so only the default mode takes it."""
    if (stored := lookup_config(task, device)) or not neighbors:
        return stored
    is_default_mode = settings.get_autotune_mode() == "quick" and requests.active_tuning is None
    must_be_reproducible = torch.are_deterministic_algorithms_enabled() or is_distributed()
    return select_from_neighbors(task, device, neighbors) if is_default_mode and not must_be_reproducible else None


def lookup_config(task: Task, device: DeviceProperties) -> Choice | None:
    """Return the choice from the user's cache or the built-in table, unless `tw.tune` requests a sweep instead."""
    key, tuning = get_cache_key(task, device), requests.active_tuning
    is_stale = tuning and tuning.again and all(done.task != task.get_tuning_key() for done in tuning.sweeps)
    # The user's cache comes from timing, which deterministic mode must not depend on. The table is constant.
    can_use_cache = not is_stale and not torch.are_deterministic_algorithms_enabled()
    if can_use_cache and (config := _resolve_entry(cache.get_user_cache().entries.get(key), task, device)):
        return Choice(task, config, "cache")
    is_tuning_requested = _get_effective_mode(device) != "off" and tuning is not None
    return None if is_tuning_requested else _lookup_table_choice(task, device)


def lookup_table_config(task: Task, device: DeviceProperties) -> Config | None:
    entry = cache.load_builtin_tables().get((cache.get_gpu_key(device), task.get_tuning_key()))
    return _resolve_entry(entry, task, device)


def _lookup_table_choice(task: Task, device: DeviceProperties) -> Choice | None:
    config = lookup_table_config(task, device)
    return Choice(task, config, "table") if config else None


def _resolve_entry(entry: dict[str, Any] | None, task: Task, device: DeviceProperties) -> Config | None:
    """Return the candidate that a stored entry names, if there is one and it fits the workspace limit."""
    if entry is None:
        return None
    config = next(
        (config for config in task.get_candidates(device) if serialize_config(config) == entry["config"]), None
    )
    return config if config is not None and task.fits_workspace(device, config) else None


def _get_effective_mode(device: DeviceProperties) -> str:
    mode = settings.get_autotune_mode()
    # A winner among the configurations that fit a limited workspace must not be stored as the task's best.
    if device.max_workspace_bytes < math.inf or torch.are_deterministic_algorithms_enabled():
        return "off"
    if requests.active_tuning is not None:
        return requests.active_tuning.mode
    # By default, servers must not stall, and all ranks must select the same configuration.
    return "off" if mode == "quick" and (torch.is_inference_mode_enabled() or is_distributed()) else mode


def is_distributed() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1").strip() not in ("", "0", "1")


def _get_best_portable_config(task: Task, device: DeviceProperties) -> Config:
    return next(config for config in task.rank_configs(device) if task.is_portable(config))


def select_candidates(task: Task, device: DeviceProperties, mode: str) -> list[Config]:
    """Return the configurations that `mode` times, in the cost model's order."""
    if not (ranked := task.rank_configs(device)):
        raise _make_no_candidate_error(task, device)
    if mode == "off":
        return ranked[:1]
    candidates = ranked[: task.quick_trial_count if mode == "quick" else None]
    # Add the best of each other kernel: the cost model compares kernels poorly, and validation needs a portable one.
    for config in ranked[len(candidates) :]:
        if type(config) not in map(type, candidates):
            candidates.append(config)
    return candidates


def _needs_validation(choice: Choice) -> bool:
    """The cache is keyed by Triton's version, and a sweep stores only a configuration that it has validated."""
    is_validated = choice.source == "cache" or is_validated_triton()
    return not is_validated and not choice.task.is_portable(choice.config)


def _is_excluded(choice: Choice) -> bool:
    """Whether validation can run depends on free memory and graph capture, and a deterministic choice must not."""
    return torch.are_deterministic_algorithms_enabled() and _needs_validation(choice)


def _can_measure(task: Task, device: DeviceProperties) -> bool:
    return not device.is_capturing and scratch.can_benchmark(task, device)


def _compile_trials(
    task: Task, device: DeviceProperties, configs: list[Config], neighbors: Sequence[Neighbor]
) -> list[Trial]:
    """`neighbors` serve the subtasks, such as a fusion strategy's GEMMs, which would otherwise be swept."""
    select_subtask_config = functools.partial(select_config, neighbors=neighbors)
    return sweep.compile_trials(
        task, device, configs, lambda config: _plan_choice(Choice(task, config, "sweep"), device, select_subtask_config)
    )


def _try_measure_trials(task: Task, device: DeviceProperties, trials: list[Trial], timed: bool) -> bool:
    """Return False if no portable baseline compiled, or if memory runs out."""
    if not any(task.is_portable(trial.config) for trial in filter_valid_trials(trials)):
        return False
    try:
        sweep.measure_trials(task, device, trials, timed)
    except torch.OutOfMemoryError:
        return False
    return True


def _record_usability(task: Task, device: DeviceProperties, trials: list[Trial]) -> None:
    for trial in trials:
        _usability[device, task.get_tuning_key(), trial.config] = trial.error is None
        if trial.has_failed:
            message = (
                f"Tileweld will not use {trial.config} for {task.get_tuning_key()} on Triton {get_triton_version()}"
            )
            warnings.warn(f"{message}: {trial.error}", CandidateWarning, stacklevel=2)


def _check_usability(choice: Choice, device: DeviceProperties, neighbors: Sequence[Neighbor]) -> bool | None:
    """Return whether `choice` compiles, fits and passes any validation, or None if validation cannot run now."""
    task, key = choice.task, (device, choice.task.get_tuning_key(), choice.config)
    if _is_excluded(choice):
        return False
    if key not in _usability:
        needs_validation = _needs_validation(choice)
        if needs_validation and not _can_measure(task, device):
            return None
        baseline_configs = [_get_best_portable_config(task, device)] if needs_validation else []
        trials = _compile_trials(task, device, [choice.config, *baseline_configs], neighbors)
        if needs_validation and trials[0].error is None and not _try_measure_trials(task, device, trials, timed=False):
            return None
        _record_usability(task, device, trials)
    return _usability[key]


def _run_sweep(task: Task, device: DeviceProperties, mode: str, neighbors: Sequence[Neighbor]) -> Choice | None:
    """Time the candidates and store the winner. Return None if they cannot be timed now."""
    if not _can_measure(task, device):
        return None
    start_time = time.perf_counter()
    trials = _compile_trials(task, device, select_candidates(task, device, mode), neighbors)
    if not _try_measure_trials(task, device, trials, timed=True):
        return None
    _record_usability(task, device, trials)
    valid_trials = filter_valid_trials(trials)
    max_score = _TIE_RATIO * min(map(get_score, valid_trials))
    winner = next(trial for trial in valid_trials if get_score(trial) <= max_score)
    entry = {"config": serialize_config(winner.config), "microseconds": round(winner.microseconds or 0, 1)}
    cache.get_user_cache().store(get_cache_key(task, device), entry)
    if (tuning := requests.active_tuning) is not None:
        tuning.sweeps.append(requests.Sweep(task.get_tuning_key(), trials, winner, time.perf_counter() - start_time))
    return Choice(task, winner.config, "sweep")


def get_score(trial: Trial) -> float:
    """Return the device time plus the host time of all launches but one, in microseconds."""
    assert trial.microseconds is not None
    launch_count = sum(1 if launch.is_triton else _TORCH_CALL_COST for launch in trial.launches)
    return trial.microseconds + HOST_US * (launch_count - 1)

"""Lengths that grow through every bucket, with the real search and mocked compilation and timing."""

import pytest
import torch

from tests.cases import CASES_BY_NAME
from tests.fake_gpu import FakeGpu, list_passes
from tests.offline import capture_call
from tileweld.autotune import cache, scratch, search, sweep
from tileweld.dispatch import buckets
from tileweld.planning import plan_cache

_LENGTHS = [2**exponent for exponent in range(4, 14)]


def count_sweeps(monkeypatch, cache_directory, name, shapes, reuses_neighbors=True):
    """Return the number of sweeps for training a case at each (length, output width) of `shapes`."""
    make_plan, swept_tasks = search.make_plan, []

    def compile_trials(task, device, configs, plan_config):
        return [
            sweep.Trial(config, task.estimate_time(device, config), plan_config(config).launches) for config in configs
        ]

    def measure_trials(task, device, trials, timed):
        swept_tasks.append(task.get_tuning_key())
        for trial in trials:
            trial.microseconds = 100 + trial.estimate

    with monkeypatch.context() as patch:
        FakeGpu(patch)
        patch.setenv("TILEWELD_AUTOTUNE", "quick")
        patch.setenv("TILEWELD_CACHE_DIR", str(cache_directory))
        patch.setattr(search, "make_plan", make_plan)
        patch.setattr(search, "compile_in_parallel", lambda *arguments: None)
        patch.setattr(search, "_usability", {})
        patch.setattr(search, "get_cache_key", lambda task, device: ("gpu", "triton", task.get_tuning_key(), "source"))
        patch.setattr(sweep, "compile_trials", compile_trials)
        patch.setattr(sweep, "measure_trials", measure_trials)
        patch.setattr(scratch, "can_benchmark", lambda *arguments: True)
        patch.setattr(cache, "load_builtin_tables", dict)
        for length, width in shapes:
            if not reuses_neighbors:
                plan_cache.clear_plan_caches()
            call = capture_call(CASES_BY_NAME[name], torch.bfloat16, b=1, m=length, k=2048, n=width)
            for key, plan_pass, _ in list_passes(call)[1:]:
                assert buckets.find_runner(key) is None
                plan_pass(key)
    plan_cache.clear_plan_caches()
    return len(swept_tasks)


@pytest.mark.cpu
def test_growing_lengths_skip_most_sweeps(monkeypatch, tmp_path):
    shapes = [(length, 8192) for length in _LENGTHS]
    sweep_count = count_sweeps(monkeypatch, tmp_path / "with", "gated_mlp", shapes)
    assert 0 < sweep_count < count_sweeps(monkeypatch, tmp_path / "without", "gated_mlp", shapes, False) / 2


@pytest.mark.cpu
def test_layers_of_other_widths_are_tuned(monkeypatch, tmp_path):
    shapes = [(4096, width) for width in (2048, 3072, 4096, 8192)]
    sweep_count = count_sweeps(monkeypatch, tmp_path / "with", "linear", shapes)
    assert sweep_count == count_sweeps(monkeypatch, tmp_path / "without", "linear", shapes, False)


@pytest.mark.cpu
def test_interleaved_layers_keep_their_own_neighbors(monkeypatch, tmp_path):
    all_shapes = [
        [(length, width) for length in _LENGTHS for width in widths] for widths in ([512], [8192], [512, 8192])
    ]
    narrow_count, wide_count, interleaved_count = (
        count_sweeps(monkeypatch, tmp_path / str(index), "linear", shapes) for index, shapes in enumerate(all_shapes)
    )
    assert interleaved_count <= narrow_count + wide_count

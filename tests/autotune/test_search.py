"""The selection order, on a fake task with mocked compilation and timing."""

import contextlib
import dataclasses
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

import tileweld as tw
from tileweld.autotune import cache, scratch, search, sweep
from tileweld.autotune.neighbors import make_neighbor
from tileweld.dispatch import runner
from tileweld.hardware.properties import ARCHITECTURES, DeviceProperties
from tileweld.planning.plan import Choice
from tileweld.planning.task import Task
from tileweld.runtime import launcher

H100 = ARCHITECTURES["sm_90"]
BEST_ESTIMATED, BEST_OF_QUICK, BEST = 0, 7, 9  # the cost model's order is the reverse of the measured one


class FakeConfig(NamedTuple):
    config_id: int


@dataclasses.dataclass(eq=False)
class FakeTask(Task):
    source: str = "a"
    gluon: bool = False  # makes BEST_ESTIMATED non-portable
    output_names = ()

    def get_kernels(self):
        return [self.source]

    def get_tuning_key(self):
        return f"Fake {self.gluon}"

    def get_buckets(self):
        return ()

    def get_candidates(self, device):
        return map(FakeConfig, range(11))

    def estimate_time(self, device, config):
        return config.config_id if config.config_id < 10 else float("inf")

    def is_portable(self, config):
        return not (self.gluon and config.config_id == BEST_ESTIMATED)

    def add_launches(self, plan, config):
        pass


@dataclasses.dataclass
class MockGpu:
    measured: list = dataclasses.field(default_factory=list)
    compiled: list = dataclasses.field(default_factory=list)
    oversized_ids: tuple = ()
    incorrect_ids: tuple = ()
    capturing: bool = False
    has_memory: bool = True
    table: dict = dataclasses.field(default_factory=dict)

    def compile_trials(self, task, device, configs, make_plan):
        self.compiled += [config.config_id for config in configs]
        return [
            sweep.Trial(config, 0, [], error="too large" if config.config_id in self.oversized_ids else None)
            for config in configs
        ]

    def measure_trials(self, task, device, trials, timed):
        self.measured.append(([trial.config.config_id for trial in trials], timed))
        for trial in trials:
            trial.microseconds = 100 - trial.config.config_id
            if trial.config.config_id in self.incorrect_ids:
                trial.error, trial.has_failed = "its output differs", True

    def set_table_entry(self, config_id):
        self.table[cache.get_gpu_key(H100), FakeTask().get_tuning_key()] = {"config": {"config_id": config_id}}


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    gpu = MockGpu()
    monkeypatch.setenv("TILEWELD_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TILEWELD_AUTOTUNE")
    monkeypatch.setattr(sweep, "compile_trials", gpu.compile_trials)
    monkeypatch.setattr(sweep, "measure_trials", gpu.measure_trials)
    monkeypatch.setattr(scratch, "can_benchmark", lambda *arguments: gpu.has_memory)
    monkeypatch.setattr(DeviceProperties, "is_capturing", property(lambda device: gpu.capturing))
    monkeypatch.setattr(search, "_usability", {})
    monkeypatch.setattr(cache, "load_builtin_tables", lambda: gpu.table)
    return gpu


def select_choice(task=None, device=H100):
    choice = search.select_config(task or FakeTask(), device)
    return choice.config.config_id, choice.source


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("", (BEST_OF_QUICK, "sweep")), (" Full ", (BEST, "sweep")), ("OFF", (BEST_ESTIMATED, "cost model"))],
)
def test_autotune_mode_sets_candidate_count(gpu, monkeypatch, mode, expected):
    monkeypatch.setenv("TILEWELD_AUTOTUNE", mode)
    assert select_choice() == expected


def test_unknown_autotune_mode_raises(gpu, monkeypatch):
    monkeypatch.setenv("TILEWELD_AUTOTUNE", "fast")
    with pytest.raises(ValueError, match="TILEWELD_AUTOTUNE must be one of off, quick, full, not 'fast'"):
        select_choice()


def test_selection_prefers_cache_then_table_then_sweep(gpu):
    gpu.set_table_entry(3)
    assert select_choice() == (3, "table")
    with tw.tune() as tuning:
        assert select_choice() == (BEST, "sweep")
    assert select_choice() == (BEST, "cache")
    assert len(gpu.measured) == 1
    assert [record["chosen"] for record in tuning.records()] == [False] * BEST + [True]


def test_table_entry_is_used_whatever_its_estimate(gpu):
    gpu.set_table_entry(BEST)
    assert select_choice() == (BEST, "table")
    assert not gpu.measured


def test_tune_again_sweeps_each_task_once(gpu):
    select_choice()
    with tw.tune(again=True):
        assert [select_choice(), select_choice()] == [(BEST, "sweep"), (BEST, "cache")]


def test_cache_depends_on_source_gpu_and_triton_but_table_on_gpu_only(gpu, monkeypatch):
    assert [select_choice()[1], select_choice()[1], select_choice(FakeTask(source="b"))[1]] == [
        "sweep",
        "cache",
        "sweep",
    ]
    assert select_choice(device=dataclasses.replace(H100, shared_memory_per_block=65536))[1] == "sweep"
    monkeypatch.setattr(triton, "__version__", "9.9.9")
    gpu.set_table_entry(3)
    assert select_choice() == (3, "table")


def test_unknown_or_oversized_table_entry_is_ignored(gpu):
    gpu.set_table_entry(77)
    gpu.oversized_ids = (3, BEST_OF_QUICK)
    assert select_choice(FakeTask(source="b")) == (BEST_OF_QUICK - 1, "sweep")
    gpu.set_table_entry(3)
    assert select_choice() == (BEST_OF_QUICK - 1, "sweep")


@pytest.mark.parametrize("condition", ["capture", "inference", "distributed", "memory"])
def test_sweep_is_skipped_when_timing_would_interfere(gpu, monkeypatch, condition):
    gpu.capturing, gpu.has_memory = condition == "capture", condition != "memory"
    monkeypatch.setenv("WORLD_SIZE", "8" if condition == "distributed" else "1")
    with torch.inference_mode(condition == "inference"):
        assert select_choice() == (BEST_ESTIMATED, "cost model")
        assert not gpu.measured
        with tw.tune():
            assert select_choice()[1] == ("sweep" if condition in ("inference", "distributed") else "cost model")


def test_deterministic_mode_ignores_cache(gpu):
    assert select_choice() == (BEST_OF_QUICK, "sweep")
    torch.use_deterministic_algorithms(True)
    try:
        assert select_choice() == (BEST_ESTIMATED, "cost model")
    finally:
        torch.use_deterministic_algorithms(False)


def test_incorrect_candidate_is_rejected_with_warning(gpu):
    gpu.incorrect_ids = (BEST_OF_QUICK,)
    with pytest.warns(search.CandidateWarning, match="its output differs"):
        assert select_choice() == (BEST_OF_QUICK - 1, "sweep")


def test_gluon_config_is_validated_on_unvalidated_triton(gpu, monkeypatch):
    monkeypatch.setenv("TILEWELD_AUTOTUNE", "off")
    monkeypatch.setattr(triton, "__version__", "9.9.9")
    gpu.capturing = True
    assert select_choice(FakeTask(gluon=True)) == (1, "cost model")
    gpu.capturing = False
    assert select_choice(FakeTask(gluon=True)) == select_choice(FakeTask(gluon=True)) == (BEST_ESTIMATED, "cost model")
    assert gpu.measured == [([BEST_ESTIMATED, 1], False)]
    search._usability.clear()
    gpu.incorrect_ids = (BEST_ESTIMATED,)
    with pytest.warns(search.CandidateWarning):
        assert select_choice(FakeTask(gluon=True)) == (1, "cost model")


@pytest.fixture
def unvalidated_triton(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "9.9.9")


@pytest.fixture
def deterministic_mode():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("has_memory", [False, True])
@pytest.mark.parametrize("was_validated", [False, True])
def test_deterministic_choice_ignores_memory_and_history(
    gpu, unvalidated_triton, deterministic_mode, has_memory, was_validated
):
    gpu.has_memory, task = has_memory, FakeTask(gluon=True)
    if was_validated:
        search._usability[H100, task.get_tuning_key(), FakeConfig(BEST_ESTIMATED)] = True
    assert select_choice(task) == (1, "cost model")
    assert [choice.config.config_id for choice in search.make_plan(H100, lambda plan: plan.add_task(task)).choices] == [
        1
    ]


def test_cached_choice_needs_no_validation(gpu, unvalidated_triton):
    task = FakeTask(gluon=True)
    cache.get_user_cache().store(search.get_cache_key(task, H100), {"config": {"config_id": BEST_ESTIMATED}})
    gpu.capturing = True
    assert select_choice(task) == (BEST_ESTIMATED, "cache")


@pytest.mark.parametrize("constraint", ["capture", "memory"])
@pytest.mark.parametrize(("mode", "final_config_id"), [("off", BEST_ESTIMATED), ("quick", BEST_OF_QUICK)])
def test_constrained_choice_compiles_once_and_is_replaced(
    gpu, unvalidated_triton, monkeypatch, constraint, mode, final_config_id
):
    @dataclasses.dataclass(eq=False)
    class LaunchingTask(FakeTask):
        def add_launches(self, plan, config):
            plan.add_torch_call(len)

    monkeypatch.setenv("TILEWELD_AUTOTUNE", mode)
    monkeypatch.setattr(runner, "get_device_properties", lambda device: H100)
    monkeypatch.setattr(scratch, "can_allocate", lambda *arguments: gpu.has_memory)
    monkeypatch.setattr(launcher, "generate_launcher", lambda launches, *_: lambda: launches[0].choice.config.config_id)
    gpu.capturing, gpu.has_memory = constraint == "capture", constraint != "memory"
    run = runner.make_runner(
        runner.PlanRequest("task", lambda plan: plan.add_task(LaunchingTask(gluon=True)), [], []), None
    )
    assert [run(), run()] == [1, 1]
    assert gpu.compiled == [1]
    gpu.capturing, gpu.has_memory = False, True
    assert [run(), run()] == [final_config_id] * 2
    assert len(gpu.measured) == 1


def test_limited_workspace_excludes_stored_choice_and_stores_none(gpu, monkeypatch):
    assert select_choice() == (BEST_OF_QUICK, "sweep")
    monkeypatch.setattr(FakeTask, "get_workspace_bytes", lambda task, device, config: int(config.config_id != 2))
    assert select_choice(device=dataclasses.replace(H100, max_workspace_bytes=0)) == (2, "cost model")
    assert select_choice() == (BEST_OF_QUICK, "cache")


@pytest.mark.parametrize("value", [tl.float16, (8, 16), tl.sigmoid], ids=["dtype", "tuple", "function"])
def test_config_with_non_json_values_round_trips_through_cache(gpu, monkeypatch, value):
    class NonJsonConfig(NamedTuple):
        config_id: int
        other: object

    monkeypatch.setattr(
        FakeTask, "get_candidates", lambda *_: [NonJsonConfig(config_id, value) for config_id in range(3)]
    )
    assert select_choice() == (2, "sweep")
    cache._open_user_cache.cache_clear()
    assert select_choice() == (2, "cache")


@dataclasses.dataclass(eq=False)
class SizedTask(FakeTask):
    buckets: tuple = (64, 64)

    def get_tuning_key(self):
        return f"Sized {self.buckets[0]}x{self.buckets[1]} {self.gluon}"

    def get_buckets(self):
        return self.buckets

    def estimate_time(self, device, config):
        return 100 + 3 * super().estimate_time(device, config)


def select_beside_neighbor(config_id, **neighbor_fields):
    neighbor = make_neighbor(Choice(SizedTask(**neighbor_fields), FakeConfig(config_id), "sweep"))
    choice = search.select_config(SizedTask(), H100, [neighbor])
    return choice.config.config_id, choice.source


@pytest.mark.parametrize(
    ("config_id", "neighbor_fields", "is_reused"),
    [
        (3, {"buckets": (32, 64)}, True),
        (3, {"buckets": (64, 128)}, True),
        (9, {"buckets": (64, 64)}, True),
        (4, {"buckets": (32, 64)}, False),  # estimated to be 12% slower than the best
        (3, {"buckets": (16, 64)}, False),
        (3, {"buckets": (32, 32)}, False),
        (3, {"buckets": (32, 64), "gluon": True}, False),
        (10, {"buckets": (64, 64)}, False),  # it does not fit
    ],
)
def test_close_configuration_of_an_adjacent_bucket_replaces_the_sweep(gpu, config_id, neighbor_fields, is_reused):
    choice = select_beside_neighbor(config_id, **neighbor_fields)
    assert choice == ((config_id, "neighbor") if is_reused else (BEST_OF_QUICK, "sweep"))
    assert bool(gpu.measured) == bool(cache.get_user_cache().entries) == (not is_reused)


@pytest.mark.parametrize(
    "setting", ["TILEWELD_AUTOTUNE=full", "TILEWELD_AUTOTUNE=off", "WORLD_SIZE=2", "tune", "deterministic"]
)
def test_only_the_default_mode_reuses_a_neighbor(gpu, monkeypatch, setting):
    if "=" in setting:
        monkeypatch.setenv(*setting.split("="))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: setting == "deterministic")
    with tw.tune("quick") if setting == "tune" else contextlib.nullcontext():
        assert select_beside_neighbor(3, buckets=(32, 64))[1] in ("sweep", "cost model")

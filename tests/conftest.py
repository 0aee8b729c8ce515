"""Shared fixtures. Without a GPU, kernels run in Triton's interpreter, which must be enabled before any import."""

import atexit
import gc
import os
import sys
import tempfile
import warnings

# Before NumPy is imported: the idle BLAS threads of one worker would spin on the cores of the others.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ["TILEWELD_AUTOTUNE"] = "off"
_cache_directory = tempfile.TemporaryDirectory()
os.environ["TILEWELD_CACHE_DIR"] = _cache_directory.name
torch.set_num_threads(1)

from tileweld import settings  # noqa: E402
from tileweld.autotune import search  # noqa: E402
from tileweld.dispatch import bucket_planner  # noqa: E402
from tileweld.planning import plan_cache  # noqa: E402
from tileweld.planning.task import Task  # noqa: E402
from tileweld.runtime import launcher  # noqa: E402

_GUARD_ELEMENTS = 64
_SENTINEL = 77  # fills guard regions and uninitialized integer buffers
_rankings = {}
_frozen_module_count = 0
atexit.register(gc.unfreeze)  # or Triton's bindings report their frozen objects as leaked


def pytest_collection_modifyitems(items):
    skipped_marker, reason = ("cpu", "runs without a GPU") if torch.cuda.is_available() else ("gpu", "needs a GPU")
    for item in items:
        if item.get_closest_marker(skipped_marker):
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_runtest_setup():
    """Exclude newly imported libraries from garbage collection, which would traverse their objects every time."""
    global _frozen_module_count
    if len(sys.modules) > _frozen_module_count + 100:
        _frozen_module_count = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def _reset_state(monkeypatch):
    """Seed the generator, clear the plan caches, and fill new buffers with NaN to expose unwritten elements."""
    get_allocator = launcher.get_allocator

    def get_poisoning_allocator(device):
        allocate = get_allocator(device)
        return lambda *layout: allocate(*layout).fill_(torch.nan if layout[-1].is_floating_point else _SENTINEL)

    monkeypatch.setattr(launcher, "get_allocator", get_poisoning_allocator)
    # Without a GPU, torch.manual_seed formats a stack trace for every uninitialized backend.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)
    plan_cache.clear_plan_caches()
    with warnings.catch_warnings():
        warnings.simplefilter("error", search.CandidateWarning)
        warnings.simplefilter("error", bucket_planner.SymbolicPlanWarning)
        yield


@pytest.fixture
def restore_fp32_precision():
    """`monkeypatch` cannot restore this attribute, which is not in its owner's dictionary."""
    precision = torch.backends.cuda.matmul.fp32_precision
    yield
    torch.backends.cuda.matmul.fp32_precision = precision


@pytest.fixture
def guarded_buffers(monkeypatch):
    """Allocate every buffer between two guard regions, and fail the test if a kernel writes to one."""
    guard_regions = []

    def get_guarded_allocator(device):
        device_type = "cpu" if device.interpreted else "cuda"

        def allocate(shape, strides, dtype):
            size = torch.Size(shape).numel()
            padded = torch.full((size + 2 * _GUARD_ELEMENTS,), _SENTINEL, dtype=dtype, device=device_type)
            guard_regions.extend((padded[:_GUARD_ELEMENTS], padded[-_GUARD_ELEMENTS:]))
            buffer = padded.new_empty(0).set_(padded.untyped_storage(), _GUARD_ELEMENTS, shape, strides)
            return buffer.fill_(torch.nan) if dtype.is_floating_point else buffer

        return allocate

    monkeypatch.setattr(launcher, "get_allocator", get_guarded_allocator)
    yield
    assert all((region == _SENTINEL).all() for region in guard_regions)


@pytest.fixture
def cached_rankings(monkeypatch):
    """Rank the candidates of identical tasks once. Only for tests that patch neither candidates nor the cost model."""
    if not settings.is_interpreting():
        return
    rank_configs = Task.rank_configs

    def get_ranking(task, device):
        views = task.get_views().values()
        storages = [view.untyped_storage() for view in views]
        layouts = [
            (view.shape, view.stride(), view.storage_offset(), storage.nbytes(), storages.index(storage))
            for view, storage in zip(views, storages, strict=True)
        ]
        key = device, device.max_workspace_bytes, task.get_tuning_key(), *layouts
        if key not in _rankings:
            _rankings[key] = rank_configs(task, device)
        return list(_rankings[key])

    monkeypatch.setattr(Task, "rank_configs", get_ranking)


@pytest.fixture
def wide_norm_strips(monkeypatch):
    """The interpreter runs programs serially, and a norm's backward over a long row has one for every 16 columns."""
    if settings.is_interpreting():
        monkeypatch.setattr("tileweld.kernels.norm.task._STRIP_BLOCK_N", 512)

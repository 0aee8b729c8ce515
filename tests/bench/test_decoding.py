"""`python -m bench.decoding`, on a tiny model."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from bench import decoding
from tests.bench.test_models import get_tiny_workload


@pytest.mark.cpu
def test_every_measurement_has_a_row_with_its_target(no_gpu, monkeypatch):
    monkeypatch.setattr("torch.cuda.Event", lambda enable_timing: mock.Mock(elapsed_time=lambda end: 1e-6))
    monkeypatch.setattr(decoding, "ProcessPoolExecutor", lambda count, context: ThreadPoolExecutor(count))
    problem = decoding.Problem("cpu", get_tiny_workload("Llama-1B 1×64"), 4, ((1, 16),))
    step, attention, speedup, first_call, unpatched_first_call = decoding.measure_rows(problem)
    assert step.endswith("of 1000 GB/s | 80% |")
    assert attention.endswith("0.2 µs, 0.8% of 1000 GB/s | **missed:** 85% |")
    assert speedup.endswith("over SDPA | 2.00× | 1× |")
    assert first_call.endswith("at most 1 |")
    assert "unpatched" in unpatched_first_call

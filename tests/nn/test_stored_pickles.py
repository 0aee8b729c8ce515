"""Modules that a release pickled still load, and give the output that was stored with them."""

from pathlib import Path

import pytest
import torch

import tileweld as tw
from tests.cases import DEVICE

_RELEASED_PICKLES = Path(__file__).parents[1] / "data" / "pickles-45a0b3e.pt"


@pytest.mark.parametrize(("name", "call_count"), [("patched", 5), ("modules", 10), ("loss", 1), ("linear_loss", 1)])
def test_released_pickle_loads_and_runs_kernels(name, call_count):
    module, inputs, expected = torch.load(_RELEASED_PICKLES, DEVICE, weights_only=False)[name]
    torch.testing.assert_close(module(*inputs), expected, rtol=1e-4, atol=1e-4)
    assert sum(call.count for call in tw.explain(module, *inputs).calls if call.fallback is None) == call_count

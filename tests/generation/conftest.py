import pytest

from tileweld import settings
from tileweld.dispatch.operator import Operator
from tileweld.generation import graphs


class DeferredCall:
    """Replaces a CUDA graph. It keeps the Python values of its capture, such as a length."""

    def __init__(self, function, device):
        self.function = function

    def launch(self, *later_graphs):
        for graph in (self, *later_graphs):
            graph.function()


@pytest.fixture
def graphs_on_any_device(monkeypatch):
    if settings.is_interpreting():
        monkeypatch.setattr(graphs, "can_capture", lambda device: True)
        monkeypatch.setattr(graphs, "Graph", DeferredCall)


@pytest.fixture
def reference_operators(monkeypatch):
    """Without a GPU, test the loop on the operators' references: the interpreter takes a second for each step."""
    if settings.is_interpreting():
        monkeypatch.setattr(Operator, "check_environment", lambda call: "the test disables kernels")


@pytest.fixture(autouse=True)
def _use_cached_rankings(cached_rankings):
    """These tests plan the same few shapes many times."""

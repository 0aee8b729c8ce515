import pytest


@pytest.fixture(autouse=True)
def _use_cached_rankings(cached_rankings):
    """These tests plan the same few shapes many times."""

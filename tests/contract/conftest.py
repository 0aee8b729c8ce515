import pytest

from tests.cases import CASES, DTYPES


@pytest.fixture(params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _use_cached_rankings(cached_rankings):
    """These tests plan the same few shapes many times."""

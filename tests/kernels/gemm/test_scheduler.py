"""The tile scheduler: its partition of K, and its replacement by another."""

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st

import tileweld as tw
from tests.checks import make_random
from tileweld.hardware.properties import ARCHITECTURES
from tileweld.kernels.epilogue import make_linear_epilogue
from tileweld.kernels.gemm import GemmTask, Operand
from tileweld.kernels.gemm.generic.config import GenericGemmConfig
from tileweld.kernels.gemm.scheduler import TileCoords, TilePartition, partition_problem
from tileweld.planning.layouts import allocate_temporary
from tileweld.sizes import cdiv


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(tile_count=st.integers(1, 140), k_tiles=st.integers(1, 3000))
def test_balance_split_k_covers_k_with_shorter_items(tile_count, k_tiles):
    device, m, k = ARCHITECTURES["sm_90"], 128 * tile_count, 64 * k_tiles
    a, b, out = (allocate_temporary(shape, torch.bfloat16) for shape in ((m, k), (k, 128), (m, 128)))
    problem = GemmTask(Operand(a, a.dtype), Operand(b, b.dtype), out, make_linear_epilogue())
    even = partition_problem(problem, device, 128, 128, 64, 1)
    balanced = even.balance_split_k(device)
    assert (balanced.num_splits - 1) * balanced.k_tiles + (balanced.short_k_tiles or balanced.k_tiles) >= k_tiles
    if balanced != even:
        idle_sm_count = device.sm_count - even.item_count
        assert 0 < cdiv(tile_count, idle_sm_count) * balanced.short_k_tiles <= balanced.k_tiles < even.k_tiles


@triton.jit
def get_row_major_tile_coords(params, item):
    return TileCoords(0, item // params.tiles_n, 0, item % params.tiles_n, 0)


@triton.jit
def get_diagonal_tile_coords(params, item):
    return TileCoords(0, item % params.tiles_m, 0, item % params.tiles_m, 0)


@pytest.mark.parametrize("get_tile_coords", [get_row_major_tile_coords, get_diagonal_tile_coords])
def test_generic_kernel_computes_tiles_of_another_scheduler(get_tile_coords, monkeypatch):
    """Outputs are filled with NaN on allocation, so a tile that the scheduler omits remains NaN."""
    make_scheduler = TilePartition.make_scheduler
    monkeypatch.setattr(
        TilePartition, "make_scheduler", lambda *args: make_scheduler(*args)._replace(get_tile_coords=get_tile_coords)
    )
    monkeypatch.setattr(GemmTask, "get_candidates", lambda *args: [GenericGemmConfig(32, 32, 32, 4, 2, 1, 0)])
    a, b = make_random(64, 64, dtype=torch.float32), make_random(64, 64, dtype=torch.float32)
    expected = a @ b
    if get_tile_coords is get_diagonal_tile_coords:
        expected[:32, 32:] = expected[32:, :32] = torch.nan
    torch.testing.assert_close(tw.matmul(a, b), expected, rtol=1e-4, atol=1e-4, equal_nan=True)

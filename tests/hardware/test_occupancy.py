import pytest

from tileweld.hardware.occupancy import compute_occupancy
from tileweld.hardware.properties import ARCHITECTURES


@pytest.mark.parametrize(
    ("arch", "registers", "warps", "shared", "blocks", "limit"),
    [
        ("sm_90", 168, 4, 114712, 2, "shared_memory"),
        ("sm_90", 168, 4, 115713, 1, "shared_memory"),  # with the 1 KB that each block reserves, two no longer fit
        ("sm_90", 168, 4, 0, 3, "registers"),
        ("sm_90", 169, 4, 0, 2, "registers"),  # registers are allocated in multiples of 8
        ("sm_90", 96, 1, 0, 20, "registers"),  # 21 would fit in the register file, but not in its four partitions
        ("sm_90", 32, 1, 0, 32, "threads"),
        ("sm_86", 32, 8, 0, 6, "threads"),
        ("sm_89", 32, 4, 101377, 0, "shared_memory"),
        ("sm_80", 128, 32, 0, 0, "registers"),
    ],
)
def test_occupancy_matches_known_values(arch, registers, warps, shared, blocks, limit):
    actual = compute_occupancy(ARCHITECTURES[arch], registers, warps, shared)
    assert (actual.blocks_per_sm, actual.warps_per_sm, actual.limited_by) == (blocks, blocks * warps, limit)

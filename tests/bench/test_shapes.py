"""`python -m bench.shapes`, on tiny operators."""

import pytest

from bench import shapes


@pytest.mark.cpu
def test_every_measurement_has_a_row_with_its_target(monkeypatch):
    monkeypatch.setattr(shapes, "_MAX_GROWTH_MIB", -(2**20))
    rows = list(shapes.measure_rows(shapes.Problem("cpu", 16, 16, [3], [5, 6], [2, 4])))
    assert len(rows) == 3 + 2 * 5 + 1
    assert all(row.endswith("at most 100 |") for row in rows[3:-1])
    assert rows[-1].startswith("| gated MLP, host memory for 2 row counts | ")
    assert "**missed:**" in rows[-1]

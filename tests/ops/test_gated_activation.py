"""Tests specific to `tw.gated_activation`. The rules that all operators share are in tests/contract."""

import pytest

import tileweld as tw
from tests.cases import ACTIVATIONS
from tests.checks import assert_accurate, make_random


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_activation_matches_reference_for_every_activation(activation):
    assert_accurate(
        lambda gate_up: tw.gated_activation(*gate_up.chunk(2, -1), activation),
        lambda gate_up: ACTIVATIONS[activation](gate_up[..., :24]) * gate_up[..., 24:],
        [make_random(3, 5, 48)],
    )

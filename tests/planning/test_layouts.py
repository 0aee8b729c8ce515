import pytest
import torch

from tileweld.planning.layouts import classify_layout, get_distinct_bytes, get_element_span, to_meta_tensor


@pytest.mark.parametrize(
    ("strides", "offset", "expected"),
    [
        ((8, 1), 0, "row"),
        ((1, 8), 0, "column"),
        ((9, 1), 0, "unaligned-row"),
        ((1, 8), 1, "unaligned-column"),
        ((16, 2), 0, "strided"),
    ],
)
def test_meta_tensor_keeps_layout_and_alignment(strides, offset, expected):
    tensor = torch.empty(256).as_strided((8, 8), strides, offset)
    assert classify_layout(to_meta_tensor(tensor)) == expected


def test_sizes_exclude_broadcast_dimensions():
    view = torch.empty(4, 8)[:, :6].expand(3, 4, 6)
    assert (get_element_span(view), get_distinct_bytes(view)) == (3 * 8 + 6, 4 * 6 * 4)

import pytest
import torch

import tvai_mca
from tests.support.parity import image_positions


@pytest.mark.parametrize(
    ("scheme", "levels", "three_by_four"),
    [
        ("raster", 576, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]),
        ("manhattan", 23, [[0, 1, 1, 0], [1, 2, 2, 1], [0, 1, 1, 0]]),
        ("concentric", 12, [[0, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0]]),
        ("reverse_raster", 576, [[11, 10, 9, 8], [7, 6, 5, 4], [3, 2, 1, 0]]),
        ("reverse_manhattan", 23, [[2, 1, 1, 2], [1, 0, 0, 1], [2, 1, 1, 2]]),
        ("folded_manhattan", 12, [[0, 1, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0]]),
    ],
)
def test_schemes(scheme, levels, three_by_four):
    assert tvai_mca.grid_positions(24, 24, scheme).unique().tolist() == list(range(levels))
    assert tvai_mca.grid_positions(3, 4, scheme).tolist() == three_by_four
    assert tvai_mca.grid_positions(1, 1, scheme).tolist() == [[0]]


def test_mask_has_the_authors_count_of_visible_pairs():
    positions = image_positions(35, (24, 24), 20)
    n = positions.shape[1]
    zeros, identity = positions.new_zeros(1, 1, n, n).float(), torch.eye(n).to(positions.device)
    layout = tvai_mca.Layout(positions=positions)
    weights = tvai_mca.attention(zeros, zeros, identity[None, None], layout, backend="torch")
    assert (positions[0, -1], (weights > 0).sum()) == (77, 208_356)


@pytest.mark.parametrize(
    ("arguments", "name"), [((0, 2), "height"), ((2, 2.0), "width"), ((2, 2, "spiral"), "scheme")]
)
def test_bad_arguments_are_named(arguments, name):
    with pytest.raises(ValueError, match=name):
        tvai_mca.grid_positions(*arguments)

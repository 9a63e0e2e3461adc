"""What the kernels visit, counted in the interpreter."""

import collections

import pytest
import torch

import tvai_mca
from tests.support.devices import needs_interpreter
from tests.support.parity import image_positions, make_qkv, two_segments

pytestmark = needs_interpreter


@pytest.fixture
def visits(monkeypatch):
    """Count the forward kernel's tiles by (masked, boosted), and skip their arithmetic."""
    from tvai_mca.kernels import configs, forward
    from tvai_mca.kernels.tiles import Tiles

    counts = collections.Counter()

    def count(state, context, tile, boost, spec):
        counts[bool(tile.edge), bool(boost)] += 1
        return state._replace(total=state.total + 1)

    monkeypatch.setattr(forward, "attend", count)

    def run(n, *arguments):
        counts.clear()
        qkv = make_qkv(n, n, heads=(1, 1), dim=128, dtype=torch.float16)
        tvai_mca.attention(*qkv, *arguments, backend="triton")
        return counts.copy()

    with configs.trying("sm90 forward 128", Tiles(128, 64, 8, 3)):
        yield run


@pytest.mark.parametrize(
    "parts",
    [(35, (24, 24), 29), (35, (48, 48), 29), (35, *[(24, 24), 3] * 7, 26)],
    ids=["24x24", "48x48", "seven"],
)
def test_mca_visits_about_as_many_tiles_as_causal(visits, parts):
    positions = image_positions(*parts)
    n = positions.shape[1]
    assert visits(n, tvai_mca.Layout(positions=positions)).total() <= 1.2 * visits(n).total()


def test_only_the_tiles_that_need_a_mask_or_a_boost_get_one(visits):
    """640 tokens are five tiles of rows by ten of keys, and one tile of rows is boosted."""
    counts = visits(640, *two_segments(640))
    assert counts == {(False, False): 12, (True, False): 8, (False, True): 8, (True, True): 2}


def test_the_tile_of_rows_that_is_not_full_sees_the_fewest_keys(visits):
    """Its 64 rows see one tile of keys. As the last rows, they would see all five."""
    assert visits(320).total() == 1 + 3 + 5


@pytest.mark.parametrize(("size", "walks"), [(1, 0), (100, 2)])
def test_only_huge_scores_take_a_second_walk(monkeypatch, size, walks):
    """The window hides whole tiles from some rows, and the scale is Gemma 4's."""
    from tvai_mca.kernels import configs, late
    from tvai_mca.kernels.tiles import Tiles

    calls, walk = [], late._walk_carefully
    monkeypatch.setattr(late, "_walk_carefully", lambda *a: calls.append(a) or walk(*a))
    q, k, v = make_qkv(256, 256, heads=(1, 1), dim=128, dtype=torch.float16)
    with configs.trying("sm90 forward 128", Tiles(128, 64, 8, 3, late=True)):
        tvai_mca.attention(q * size, k, v, scale=1.0, window=20, backend="triton")
    assert len(calls) == walks


def test_padding_is_skipped(visits):
    padded = tvai_mca.Layout(key_mask=torch.arange(640)[None] >= 384)
    assert visits(640, padded) == visits(256)


def test_the_bounds_check_catches_a_stray_load():
    from tvai_mca.kernels.rope import rotate

    x, short = torch.ones(1, 1, 8, 16), torch.ones(1, 4, 16)
    with pytest.raises(Exception, match="outside its tensors"):
        rotate(x, short, short)

"""Any entry of the tile table gives the right result, and only a sound file of winners is used."""

import json
import math

import pytest
import torch

import tvai_mca
from tests.support.devices import DEVICE, needs_triton
from tests.support.parity import assert_parity, make_qkv, make_rotary, randn, tensor, two_segments
from tvai_mca.reference import eager_attention
from tvai_mca.testing import assert_close

pytestmark = needs_triton
triton = pytest.importorskip("triton")

from tvai_mca.kernels import configs, forward, tiles, vendor  # noqa: E402

CARD = configs.gpu(torch.device(DEVICE))
KEY, OTHER = CARD.key("forward", 128), tiles.Tiles(64, 64, 4, 2)


def spy(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.fixture(params=[False, True], ids=["in-order", "late"])
def tma(request, monkeypatch):
    """Turn TMA on, and count the descriptors that are made."""
    if not KEY.startswith(("sm90", "sm100")):
        pytest.skip("TMA is offered from sm_90 on")
    with configs.trying(KEY, tiles.SHIPPED[KEY]._replace(tma=True, late=request.param)):
        yield spy(monkeypatch, forward, "describe")


@pytest.fixture
def cudnn(monkeypatch):
    """Turn the vendor's kernel on from 40 tokens, and count its calls."""
    with configs.trying(KEY, tiles.SHIPPED[KEY]._replace(vendor_from=40)):
        yield spy(monkeypatch, vendor, "_causal")


@pytest.mark.parametrize("dim", [72, 128])
def test_tma_loads(tma, dim):
    index = torch.arange(203, device=DEVICE)
    key_mask = torch.stack([index >= 5, index < 170])
    q, k, v = make_qkv(150, 203, batch=2, heads=(4, 2), dim=dim, dtype=torch.bfloat16)
    k, v = (x.masked_fill(~key_mask[:, None, :, None], torch.nan) for x in (k, v))
    assert_parity("triton", q, k, v, *two_segments(203, 2, key_mask=key_mask))
    assert len(tma) == 2


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("n", [31, 32, 33, 64, 97])
def test_spans_around_a_tiles_length(late, n):
    """The last tile is moved back over keys that were taken, and never over the padding."""
    index = torch.arange(n + 5, device=DEVICE)[None]
    key_mask = (index >= 3) & (index < n + 3)
    q, k, v = make_qkv(n + 5, n + 5, heads=(2, 1), dim=128, dtype=torch.bfloat16)
    k, v = (x.masked_fill(~key_mask[:, None, :, None], torch.nan) for x in (k, v))
    with configs.trying(KEY, tiles.Tiles(64, 32, 4, 3, late=late)):
        assert_parity("triton", q, k, v, *two_segments(n + 5, key_mask=key_mask))


@pytest.mark.parametrize("level", [-8192, -1024, -520, -500, 0, 1000, 1024, 8192])
def test_a_late_loop_at_any_level_of_scores(level):
    """`level` is in powers of two. The sums are exact, so that the loop's errors alone show."""
    q, k, v = make_qkv(100, 100, heads=(1, 1), dim=128, dtype=torch.float16)
    q, k = q.round(), k.round()
    q[..., 0], k[..., 0] = 8, level
    with configs.trying(KEY, tiles.Tiles(64, 32, 4, 3, late=True)):
        out = tvai_mca.attention(q, k, v, scale=math.log(2) / 8, window=20, backend="triton")
    q[..., 0] = 0  # which changes no weight
    exact, eager = (
        eager_attention(*qkv, tvai_mca.Layout(), scale=math.log(2) / 8, window=20)
        for qkv in ([x.double() for x in (q, k, v)], (q, k, v))
    )
    assert_close(out, exact, eager)


def test_tma_gives_way_where_it_cannot_load(tma):
    q, k, v = make_qkv(40, 40, dim=128, dtype=torch.float16)
    backwards = torch.arange(40, device=DEVICE).flip(0)[None]
    assert_parity("triton", q, k, v, *two_segments(40, positions=backwards))
    assert_parity("triton", q, k, randn(1, 1, 40, 129, dtype=torch.float16)[..., 1:])
    assert not tma


def test_the_vendor_takes_the_plain_rows_of_a_causal_prefill(cudnn):
    q, k, v = make_qkv(50, 50, batch=2, heads=(4, 2), dim=128, dtype=torch.float16)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    layout, gains = two_segments(50, 2, boost_from=tensor([49, 40]))
    for arguments in ((), (layout,), (layout, gains)):
        assert assert_parity("triton", q, k, v, *arguments)[0].stride() == q.stride()
    assert len(cudnn) == 3


def test_the_vendor_takes_nothing_else(cudnn):
    (q, k, v), index = (
        make_qkv(50, 50, dim=128, dtype=torch.float16),
        torch.arange(50, device=DEVICE),
    )
    for fields in (
        {"key_mask": index[None] > 2},
        {"key_mask": index[None] < 47},
        {"positions": index[None] // 2},
        {"positions": -index[None]},
        {"boost_from": tensor([10])},
    ):
        assert_parity("triton", q, k, v, *two_segments(50, **fields))
    assert_parity("triton", q, k, v, None, None, make_rotary(50, 128))
    assert_parity("triton", q[:, :, 5:], k, v)
    assert_parity("triton", *(x[:, :, :39] for x in (q, k, v)))
    assert_parity("triton", q, k, v, grad=True)
    assert not cudnn


def test_winners_are_kept_by_card_and_reach_the_launch(tuned_folder, monkeypatch):
    tiles.save_tuned(CARD.name, {KEY: OTHER})
    tiles.save_tuned(CARD.name, {CARD.key("decode", 64): OTHER})
    assert tiles.load_tuned(CARD.name) == {KEY: OTHER, CARD.key("decode", 64): OTHER}
    assert tiles.load_tuned("another card") == {}
    launches = spy(monkeypatch, forward, "launch")
    tvai_mca.attention(*make_qkv(20, 20, dim=128, dtype=torch.float16), backend="triton")
    assert launches[0][3] == OTHER


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "",
        lambda text: "[]",
        lambda text: "[" * 9999,
        lambda text: "\udcff",
        lambda text: text.replace('"block_m": 64', '"block_m": 48'),
        lambda text: json.dumps(json.loads(text)["tiles"]),
    ],
)
def test_a_damaged_file_means_the_shipped_tiles(tuned_folder, damage):
    tiles.save_tuned(CARD.name, {KEY: OTHER})
    (path,) = tuned_folder.iterdir()
    path.write_text(damage(path.read_text()), errors="surrogateescape")
    assert configs.tiles_of(CARD, KEY) == tiles.SHIPPED[KEY]


@pytest.mark.parametrize("change", ["triton", "kernels"])
def test_a_stale_file_means_the_shipped_tiles(tuned_folder, monkeypatch, change):
    tiles.save_tuned(CARD.name, {KEY: OTHER})
    (path,) = tuned_folder.iterdir()
    if change == "triton":
        monkeypatch.setattr(triton, "__version__", "99.0.0")
        path.rename(tiles.tuned_path(CARD.name))
    else:
        (tuned_folder / "forward.py").write_text("# a later release")
        monkeypatch.setattr(tiles, "SHIPPED_PATH", tuned_folder / "tiles.json")
    assert configs.tiles_of(CARD, KEY) == tiles.SHIPPED[KEY]

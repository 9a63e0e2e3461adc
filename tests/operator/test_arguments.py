"""Every bad argument gets an error that names it."""

import subprocess
import sys
import types

import pytest
import torch

import tvai_mca
from tests.support.devices import each_backend, needs_triton
from tests.support.parity import assert_parity, make_qkv, make_rotary, randn, tensor, two_segments
from tvai_mca import Layout, ops


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"segments": [[[0, 5], [4, 8]]]}, "segments must not overlap"),
        ({"segments": [[[0, 9], [2, 3]]]}, "segments must not overlap"),
        ({"segments": [[[5, 4]]]}, "segments must have 0 <= start"),
        ({"segments": [[[-1, 4]]]}, "segments must have 0 <= start"),
        ({"segments": [[0, 4]]}, "segments must have shape"),
        ({"segments": [[[0, 4, 5]]]}, "segments must have shape"),
        ({"segments": [[[0.0, 4.0]]]}, "segments must have an? integer"),
        ({"boost_from": [-1]}, "boost_from"),
        ({"key_mask": [[1, 0]]}, "key_mask must have a boolean"),
        ({"positions": [[0, 1]], "key_mask": [[True]]}, "key_mask has shape"),
        ({"boost_from": [0, 1], "key_mask": [[True]] * 3}, "key_mask has shape"),
    ],
)
def test_layout(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Layout(**{name: tensor(value) for name, value in fields.items()})


BAD_CALLS = {
    "q must be a tensor": lambda: {"q": None},
    "k must have shape": lambda: {"k": randn(2, 8, 16)},
    "v must have the shape of k": lambda: {"v": randn(1, 2, 7, 16)},
    "v is torch.float16": lambda: {"v": randn(1, 2, 8, 16).half()},
    "k is on meta": lambda: {"k": randn(1, 2, 8, 16).to("meta")},
    "q has 3 heads": lambda: {"q": randn(1, 3, 8, 16)},
    "q has 9 tokens": lambda: {"q": randn(1, 4, 9, 16)},
    "q and k must share": lambda: {"q": randn(1, 4, 8, 32)},
    "layout must be": lambda: {"layout": {}},
    "layout.segments reach past": lambda: {"layout": two_segments(9)[0]},
    "layout.segments has batch size 2": lambda: {"layout": two_segments(8, batch=2)[0]},
    "layout.positions covers 2": lambda: {"layout": Layout(positions=tensor([[0, 1]]))},
    "gains need a layout with segments": lambda: {"layout": None},
    "gains must be finite": lambda: {"gains": tensor([0.5, torch.nan])},
    "gains must have shape": lambda: {"gains": [0.5]},
    "gains must be a floating": lambda: {"gains": tensor([1, 2])},
    r"gains must have shape .* got \(1, 2, 2\)": lambda: {"gains": randn(1, 2, 2)},
    r"biases must have shape .* got \(2, 4, 2\)": lambda: {"biases": randn(2, 4, 2)},
    r"biases must have shape .* got \(\)": lambda: {"biases": tensor(0.5)},
    "biases need a layout": lambda: {"layout": None, "gains": None, "biases": [1.0, 2.0]},
    "biases must be finite": lambda: {"biases": randn(1, 4, 2).log().requires_grad_()},
    "biases is on meta": lambda: {"biases": randn(2).to("meta")},
    "window must be a positive integer; got 0": lambda: {"window": 0},
    "window must be a positive integer; got 2.5": lambda: {"window": 2.5},
    "softcap must be": lambda: {"softcap": torch.nan},
    "rotary requires a gradient": lambda: {"rotary": [randn(1, 8, 16).requires_grad_()] * 2},
    "rotary must be a pair": lambda: {"rotary": randn(1, 8, 16)},
    "rotary must hold two tables": lambda: {"rotary": make_rotary(7, 16)},
    "even R <= 16": lambda: {"rotary": make_rotary(8, 18)},
    "scale must be": lambda: {"scale": 0},
    "backend must be": lambda: {"backend": "flash"},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_attention(message):
    good = (*make_qkv(8, 8, heads=(4, 2), dim=16), *two_segments(8))
    arguments = dict(zip(("q", "k", "v", "layout", "gains"), good, strict=True))
    with pytest.raises((ValueError, TypeError), match=message):
        tvai_mca.attention(**arguments | BAD_CALLS[message]())


def test_a_table_that_an_optimiser_ruins_is_refused():
    qkv, (layout, gains) = make_qkv(8, 8), two_segments(8)
    optimiser = torch.optim.SGD([gains.requires_grad_()])
    (tvai_mca.attention(*qkv, layout, gains).sum() * torch.nan).backward()
    optimiser.step()
    with pytest.raises(ValueError, match="gains must be finite"):
        tvai_mca.attention(*qkv, layout, gains)


@needs_triton
def test_heads_past_the_kernels_limit():
    qkv = make_qkv(1, 4, dim=257)
    with pytest.raises(ValueError, match="up to 256"):
        tvai_mca.attention(*qkv, backend="triton")
    assert_parity("torch", *qkv)


def test_limits_are_refused_at_once():
    q, k, _ = make_qkv(1, 1)
    with pytest.raises(ValueError, match="limit of 16777216"):
        tvai_mca.attention(q, *[k.expand(-1, -1, 2**24 + 1, -1)] * 2)
    with pytest.raises(ValueError, match="limit is 65536"):
        Layout(tensor([[[0, 0]]]).expand(1, 2**16 + 1, 2))


@each_backend
def test_empty_inputs(backend):
    for qkv in (make_qkv(0, 4), make_qkv(3, 4, batch=0)):
        assert tvai_mca.attention(*qkv, backend=backend).shape == qkv[0].shape
        assert (
            tvai_mca.attention(*qkv, backend=backend, return_lse=True)[1].shape == qkv[0].shape[:3]
        )
    no_segments = Layout(tensor([[[0, 0]]])[:, :0])
    assert_parity(backend, *make_qkv(3, 4), no_segments, tensor([0.5])[:0])


@each_backend
def test_one_layout_serves_a_growing_cache_and_ignores_later_edits(backend):
    segments = tensor([[[1, 5], [5, 9]]])
    layout, gains = Layout(segments), tensor([0.5, 0.9])
    segments.zero_()
    for n_queries, n_keys in ((9, 9), (1, 10), (1, 11)):
        qkv = make_qkv(n_queries, n_keys)
        (out,) = assert_parity(backend, *qkv, layout, gains)
        assert not torch.allclose(out, tvai_mca.attention(*qkv, backend=backend))


@each_backend
def test_edits_to_a_layouts_fields_do_not_reach_it(backend):
    qkv, fields = make_qkv(9, 9), ("segments", "boost_from", "positions", "key_mask")
    given = [[[1, 9]]], [3], [[0, 1, 1, 2, 3, 4, 5, 6, 7]], [[False] + [True] * 8]
    layout = Layout(*map(tensor, given))
    for name in fields:
        getattr(layout, name).zero_()
    assert [getattr(layout, name).tolist() for name in fields] == list(given)
    (out,) = assert_parity(backend, *qkv, layout, [0.5])
    assert torch.equal(out, assert_parity(backend, *qkv, Layout(*map(tensor, given)), [0.5])[0])


@needs_triton
@pytest.mark.parametrize(("major", "default"), [(7, "torch"), (8, "triton"), (12, "triton")])
def test_cards_whose_tensor_cores_triton_lacks_default_to_torch(monkeypatch, major, default):
    card = types.SimpleNamespace(major=major)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert ops.choose_backend(None, torch.device("cuda", 0)) == default


def test_without_triton():
    program = (
        "import sys; sys.modules['triton'] = None\n"
        "import pytest, torch, tvai_mca\n"
        "x = torch.randn(1, 1, 20, 8, requires_grad=True)\n"
        "tvai_mca.attention(x, x, x).sum().backward()\n"
        "with pytest.raises(ImportError, match='needs the triton package'):\n"
        "    tvai_mca.attention(x, x, x, backend='triton')\n"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

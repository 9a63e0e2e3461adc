"""The PyTorch backend's own paths: what it keeps between calls, and how it cuts and reads them."""

import pytest
import torch

import tvai_mca
from tests.support.devices import DEVICE, each_dtype
from tests.support.parity import (
    assert_parity,
    image_positions,
    learned,
    make_qkv,
    randn,
    tensor,
    two_segments,
)
from tvai_mca import gathered, ops
from tvai_mca.chunked import blocks, decode, prefill, short
from tvai_mca.plan import Call, Fork, Keys, Window, in_branch, spread
from tvai_mca.reference import dense_attention
from tvai_mca.testing import assert_close
from tvai_mca.testing.problems import Problem, Shape


@pytest.mark.parametrize("window", [None, Window(9), Window(62)], ids=str)
@pytest.mark.parametrize("branches", [1, 2])
@pytest.mark.parametrize("pads", [(0, 0), (3, 3), (0, 7)], ids=str)
def test_each_step_on_a_growing_cache_sees_its_own_keys(window, branches, pads):
    index, fork = torch.arange(70, device=DEVICE), 58 if branches == 2 else 70
    real, boosted = index >= tensor(pads)[:, None], tensor([[False, True][-branches:]] * 2)
    keys = Keys(index.expand(2, -1), real, (index % 3).expand(2, -1))
    q, k, v = make_qkv(branches, spread(70, fork), batch=2)
    gains = tensor([0.5, 0.9])
    for token in range(58, 70):
        twins = Fork(fork, boosted) if branches == 2 else None
        queries = torch.full_like(boosted, token, dtype=torch.int64)
        plan = keys.plan(boosted, sort=False, queries=queries, window=window, fork=twins)
        unwritten = torch.arange(k.shape[2], device=DEVICE) >= spread(token + 1, fork)
        cache = (x.masked_fill(unwritten[:, None], torch.nan) for x in (k, v))
        out = ops.attend(Call(q, *cache, plan, 0.2, gains), "torch")

        visible = real & (index <= token) & (token - index < (window or Window(70)).size)
        for row in range(branches):
            columns = spread(index, fork) + row * (index >= fork)
            own = (x.double() for x in (q[:, :, row, None], k[:, :, columns], v[:, :, columns]))
            g = tensor([0, *gains])[index % 3] * boosted[0, row]
            assert_close(
                out[:, :, row, None], dense_attention(*own, visible[:, None, None], g, 0.2)
            )


@pytest.mark.parametrize("shape", [(2,), (1, 2, 2)], ids=str)
def test_an_edit_to_a_table_or_to_the_labels_reaches_the_next_step(shape):
    """Under inference mode, PyTorch does not count edits."""
    qkv = make_qkv(1, 30)
    with torch.inference_mode():
        layout, gains = two_segments(30)[0], randn(*shape)
        for _ in range(6):
            assert_parity("torch", *qkv, layout, gains.add_(0.25))
        plan = layout.plan(1, 1, 30, qkv[0].device)
        plan.labels.zero_()
        out = ops.attend(Call(*qkv, plan._replace(), 0.2, gains), "torch")
    assert_close(
        out, tvai_mca.attention(*(x.double() for x in qkv), scale=0.2, backend="reference")
    )


@each_dtype
@pytest.mark.parametrize("heads", [(2, 2), (6, 2)], ids=str)
@pytest.mark.parametrize("in_pieces", [False, True], ids=["whole", "pieces"])
def test_a_long_cache_in_any_layout(monkeypatch, dtype, heads, in_pieces):
    """From this size on, a step takes other forms of its products, which depend on the strides."""
    if in_pieces:
        monkeypatch.setattr(decode, "_SCORES", 1)
    q, k, v = make_qkv(2, 300, batch=2, heads=heads, dim=128, dtype=dtype)
    key_mask = torch.arange(300, device=DEVICE) >= tensor([[5], [20]])
    layout, _ = two_segments(300, 2, key_mask=key_mask)
    k, v = (x.masked_fill(~key_mask[:, None, :, None], torch.nan) for x in (k, v))
    for arrange in (
        lambda x: x.contiguous(),
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.cat([x, x], dim=2)[:, :, 300:],
        lambda x: torch.cat([x[..., :3], x], dim=3)[..., 3:],
        lambda x: x.mT.contiguous().mT,
        lambda x: x[:1].expand_as(x),
    ):
        for own in ((k, v), (k.nan_to_num(), v.nan_to_num())):
            assert_parity("torch", q, *map(arrange, own), layout, **learned(1, heads[0], 2))


@pytest.mark.parametrize("n_keys", [2**14, 2**18])
def test_rounding_does_not_pile_up_over_many_keys(n_keys):
    q, k, v = make_qkv(1, n_keys, heads=(1, 1), dim=16)
    assert_parity("torch", q / 4, k, v + 3, *two_segments(n_keys))


@pytest.mark.parametrize("threads", [1, 2, 8])
@pytest.mark.parametrize("scheme", ["raster", "manhattan"])
def test_a_prefill_is_right_however_it_is_cut(monkeypatch, threads, scheme):
    """The sizes are scaled down, so that this prompt has blocks of every kind."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(prefill, "CPU", blocks.Sizes(causal=20, near=5, masked=12, dense=3))
    monkeypatch.setattr(prefill, "_PIECE", 1)
    monkeypatch.setattr(prefill, "blocks", blocks.blocks.__wrapped__)
    monkeypatch.setattr(blocks, "_NEAR", 40)
    monkeypatch.setattr(blocks, "_RUN", 2)
    monkeypatch.setattr(blocks, "_KEPT_MASKS", 1200)
    positions = image_positions(25, (7, 7), 16, scheme=scheme)
    key_mask = torch.arange(90, device=DEVICE) >= tensor([[0], [9]])
    fields = {"positions": positions, "key_mask": key_mask, "boost_from": tensor([83])}
    layout, _ = two_segments(90, 2, **fields)
    qkv = make_qkv(90, 90, batch=2, heads=(6, 3))
    assert_parity("torch", *qkv, layout, **learned(1, 6, 2), grad=True)


@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("fork", [300, 2**24], ids=["twins", "one-branch"])
@pytest.mark.parametrize("fused", ["forward", "backward"])
def test_blocks_cover_each_visible_pair_once(window, fork, fused):
    positions = image_positions(20, (24, 24), 20).cpu()
    layout = tvai_mca.Layout(positions=positions, key_mask=torch.arange(616)[None] >= 9)
    rows = layout.plan(1, 616, 616, positions.device, window).rows[0]
    (start, stop, _), slots = rows[..., None], torch.arange(616)
    cut = blocks.blocks(rows.numpy().tobytes(), fork, False, fused, blocks.CPU, rows.device)
    count = torch.zeros(616, 616)
    for block in cut:
        mask = block.mask(rows.device)
        count[block.rows, block.slots] += 1 if mask is None else mask == 0
    assert count.bool().equal((start <= slots) & (slots < stop) & in_branch(slots, stop, fork))
    assert count.max() == 1
    if window is None:
        assert any(block.kind == "shared" for block in cut) == (fused == "backward")


@each_dtype
@pytest.mark.parametrize("scheme", ["raster", "manhattan"])
@pytest.mark.parametrize("n_queries", [30, 70])
@pytest.mark.parametrize("most_keys", [0, 70], ids=["blocks", "one-tile"])
def test_a_short_call_ignores_what_its_padding_holds(
    monkeypatch, dtype, scheme, n_queries, most_keys
):
    monkeypatch.setattr(short, "_KEYS", most_keys)
    index, positions = (
        torch.arange(70, device=DEVICE),
        image_positions(12, (7, 7), 9, scheme=scheme),
    )
    key_mask = torch.stack([index >= 0, index >= 9, index < 66, index % 5 > 0, index < 0])
    layout = tvai_mca.Layout(positions=positions, key_mask=key_mask)
    q, k, v = make_qkv(n_queries, 70, batch=5, heads=(4, 2), dtype=dtype)
    assert_parity("torch", q, k, v, layout, grad=True)

    def results(*qkv):
        qkv = [x.detach().requires_grad_() for x in qkv]
        out, lse = tvai_mca.attention(*qkv, layout, backend="torch", return_lse=True)
        again = tvai_mca.attention(*qkv, layout, backend="torch")
        return out, lse, *torch.autograd.grad(again, qkv, qkv[0].detach())

    clean = results(q, k, v)
    q = q.masked_fill(clean[1].isinf()[..., None], torch.nan)
    k, v = (x.masked_fill(~key_mask[:, None, :, None], torch.nan) for x in (k, v))
    assert all(map(torch.equal, results(q, k, v), clean))


@pytest.mark.parametrize("spare", [0, 3], ids=["lines", "odd-strides"])
def test_paged_steps_gathered_a_few_at_a_time(monkeypatch, spare):
    def on_other_strides(call, attend):
        k, v = (torch.cat([x, x[..., :spare]], dim=3)[..., :16] for x in (call.k, call.v))
        gathered.attend_gathered(call._replace(k=k, v=v), attend)

    monkeypatch.setattr(ops, "attend_gathered", on_other_strides)
    monkeypatch.setattr(gathered, "_PART", 2 * 2 * 60 * 16)
    features = "tables", "padding", "pages"
    problem = Problem("twin", features, Shape(5, 4, 2, 16, 40), torch.device(DEVICE), torch.float32)
    assert all(parity.passed for parity in problem.check("torch"))

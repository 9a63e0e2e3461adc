"""A server's call: a ragged batch on a paged cache, in which each request has its own method."""

from typing import NamedTuple

import pytest
import torch

from tests.support.devices import DEVICE, each_backend, every_backend
from tests.support.parity import assert_agree, image_positions, make_qkv, randn
from tvai_mca import ops
from tvai_mca.plan import MAX_KEYS, Call, Fork, Keys, Window, spread
from tvai_mca.reference import dense_attention
from tvai_mca.testing.pages import on_pages

HEADS = (4, 2)


class Request(NamedTuple):
    """Its tokens so far, as `image_positions` takes them. The last `new` are in this call."""

    parts: tuple
    prompt: int
    new: int
    contrast: bool = False


MIXED = [
    Request((150,), prompt=100, new=1),
    Request((3, (6, 6), 101), prompt=50, new=1, contrast=True),
    Request((1,), prompt=1, new=1, contrast=True),
    Request((2, (9, 8), 66), prompt=140, new=140, contrast=True),  # a whole prompt
    Request((90,), prompt=200, new=37),  # a chunk from the middle of one
    Request((33,), prompt=33, new=1),  # the last token of one
    Request((4, (4, 4), 70), prompt=30, new=75, contrast=True),  # resumed after preemption
]


class Entry:
    """One request, with a column for each token and twin."""

    def __init__(self, request, window):
        levels = image_positions(*request.parts)
        index = torch.arange(levels.shape[1], device=DEVICE)
        fork = request.prompt - 1 if request.contrast else len(index)
        token = torch.cat([index, index[fork:]]).sort().values
        twin = token == torch.nn.functional.pad(token, (1, -1), value=-1)
        assert torch.equal(spread(token, fork) + twin, torch.arange(len(token), device=DEVICE))
        asks = token >= len(index) - request.new
        boosted = (twin if request.contrast else token >= request.prompt - 1)[asks]
        labels = (index % 4) * (index < request.prompt)
        self.plan = Keys(levels, levels >= 0, labels[None]).plan(
            boosted[None],
            sort=True,
            queries=token[asks][None],
            window=window and Window(window),
            fork=Fork(fork, twin[asks][None]),
        )
        if not request.contrast:
            self.plan.forks.fill_(MAX_KEYS)
        distance = levels[0, token[asks], None] - levels[0, token]
        self.visible = (distance >= 0) & (distance < (window or MAX_KEYS))
        self.visible &= (token < fork) | (twin == twin[asks, None])
        self.labels = labels[token] * boosted[:, None]
        self.shape = self.visible.shape


def batch_of(requests, window=None, dim=32, dtype=torch.float32):
    """The entries, their q, k and v end to end, and a function that splits those."""
    entries = [Entry(request, window) for request in requests]
    n_queries, n_keys = zip(*(entry.shape for entry in entries), strict=True)

    def split(q, k, v):
        return zip(entries, q.split(n_queries, 2), k.split(n_keys, 2), v.split(n_keys, 2))  # noqa: B905

    return make_qkv(sum(n_queries), sum(n_keys), heads=HEADS, dim=dim, dtype=dtype), split


def paged_call(split, qkv, page_size):
    return on_pages([Call(*own, entry.plan, 0.2) for entry, *own in split(*qkv)], page_size)


def run(call, backend):
    out = torch.full_like(call.q, torch.nan)
    ops.attend_paged(call._replace(out=out), backend)
    return out


@every_backend
@pytest.mark.parametrize(
    ("requests", "page_size", "window", "dim", "dtype"),
    [
        (MIXED, 16, None, 32, torch.float32),
        (MIXED, 48, 40, 24, torch.bfloat16),
        (MIXED[:1], 128, None, 64, torch.float16),
        ([Request((700,), prompt=500, new=1, contrast=True)], 32, None, 32, torch.float16),
        (MIXED[3:5], 256, None, 32, torch.float16),
    ],
    ids=["mixed", "window", "step", "split-keys", "chunks"],
)
def test_each_request_gets_what_it_would_alone(backend, requests, page_size, window, dim, dtype):
    qkv, split = batch_of(requests, window, dim, dtype)

    def ours(*qkv, gains, biases):
        return run(paged_call(split, qkv, page_size)._replace(gains=gains, biases=biases), backend)

    def eager(*qkv, gains, biases):
        outs = []
        for (entry, q, k, v), *tables in zip(split(*qkv), gains, biases, strict=True):
            g, b = (torch.nn.functional.pad(x, (1, 0))[:, entry.labels].to(q) for x in tables)
            outs.append(dense_attention(q, k, v, entry.visible, g, 0.2, b=b))
        return torch.cat(outs, dim=2)

    gains, biases = (randn(len(requests), HEADS[0], 3, seed=seed) / 2 for seed in (5, 6))
    assert_agree(ours, eager, qkv, gains=gains, biases=biases)


@each_backend
def test_the_fresh_keys_go_to_their_pages_and_nothing_else_changes(backend):
    qkv, split = batch_of(MIXED[1:2] + MIXED[4:5], dim=16)
    call = paged_call(split, qkv, 16)
    run(call, backend)
    for pages, (_, _, *whole) in zip(call.pages.table.long(), split(*qkv), strict=True):
        for cache, x in zip((call.k, call.v), whole, strict=True):
            assert torch.equal(cache[pages].transpose(0, 1).flatten(1, 2)[:, : x.shape[2]], x[0])
    assert call.k.isfinite().sum() == call.v.isfinite().sum() == qkv[1].numel()


@each_backend
def test_entries_in_any_order_and_a_padding_row(backend):
    """A captured graph runs more rows than there are requests."""
    qkv, split = batch_of([MIXED[0], Request((1,), 1, 1), MIXED[4]], dim=16)
    call = paged_call(split, qkv, 16)._replace(gains=randn(3, HEADS[0], 3))
    expected = run(call, backend)
    expected[:, :, 1] = 0

    call, order = paged_call(split, qkv, 16), torch.tensor([2, 0, 1], device=DEVICE)
    call.plan.rows[:, :, 1], call.fresh.columns[1] = 0, -1
    plan = call.plan._replace(**{n: getattr(call.plan, n)[order] for n in call.plan._fields[2:]})
    pages = call.pages._replace(table=call.pages.table[order], entries=order.argsort().int())
    call = call._replace(plan=plan, pages=pages, gains=randn(3, HEADS[0], 3)[order])
    assert torch.equal(run(call, backend), expected)
    assert call.k[pages.table[2, 0]].isnan().all()


@each_backend
def test_pages_past_32_bits(backend):
    qkv, split = batch_of([Request((40,), 30, 1, True), Request((40,), 40, 20)], dtype=torch.half)
    call = paged_call(split, qkv, 16)
    strides = (2**31 // 32 + 4096) * 16, *call.k.stride()[1:]
    # Only the memory under the views is ever touched.
    k, v = (x.new_empty_strided(x.shape, strides).copy_(x) for x in (call.k, call.v))
    assert (len(k) - 1) * k.stride(0) > 2**32
    assert torch.equal(run(call._replace(k=k, v=v), backend), run(call, backend))

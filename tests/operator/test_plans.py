"""What only models ask of the backends: packed samples, other windows, two branches, a cache."""

import pytest
import torch

from tests.support.devices import DEVICE, each_backend, every_backend
from tests.support.parity import assert_agree, image_positions, learned, make_qkv, tensor
from tvai_mca import ops
from tvai_mca.plan import SUMMED_LABELS, Call, Fork, Fresh, Keys, Window, spread
from tvai_mca.reference import dense_attention
from tvai_mca.testing import assert_close


def of_pairs(table, labels, boosted, like):
    """A (1, H, S) table as (B, H, Lq, Lk), given labels (Lk,) and boosted rows (B, Lq)."""
    of_keys = torch.nn.functional.pad(table, (1, 0))[:, :, None, labels]
    return (of_keys * boosted[:, None, :, None]).to(like.dtype)


def packed(*samples, scheme):
    """Each token's place and its sample's first place, (1, L), for samples laid end to end."""
    places, origins = [], []
    for parts in samples:
        first = max(places, default=-1) + 1
        own = (first + image_positions(*parts, scheme=scheme)[0]).tolist()
        places, origins = places + own, origins + [first] * len(own)
    return tensor([places]), tensor([origins])


def assert_plan(backend, keys, window, visible, n_queries, dtype):
    """Hold the plan of `keys` to a dense mask, (B, Lk, Lk). Every fifth row is boosted."""
    batch, n_keys = keys.levels.shape
    n_queries, index = n_queries or n_keys, torch.arange(n_keys, device=DEVICE)
    labels, boosted = index % 3, (index[-n_queries:] % 5 == 0).expand(batch, -1)
    keys = keys._replace(labels=labels.expand(batch, -1))
    plan = keys.plan(boosted, sort=not keys.is_sorted(), window=window)

    def ours(q, k, v, gains, biases):
        return ops.attend(Call(q, k, v, plan, 0.3, gains, biases=biases), backend)

    def eager(q, k, v, gains, biases):
        g, b = (of_pairs(table, labels, boosted, q) for table in (gains, biases))
        return dense_attention(q, k, v, visible[:, None, -n_queries:], g, 0.3, b=b)

    qkv = make_qkv(n_queries, n_keys, batch, dtype=dtype)
    assert_agree(ours, eager, qkv, grad=n_queries > 16, **learned(1, 2, 2))


@every_backend
@pytest.mark.parametrize(
    ("n_queries", "dtype"), [(12, torch.float32), (None, torch.float16)], ids=["decode", "training"]
)
@pytest.mark.parametrize("scheme", ["raster", "manhattan"])
@pytest.mark.parametrize("window", [None, Window(6), Window(7, chunked=True)], ids=str)
def test_packed_samples(backend, n_queries, dtype, scheme, window):
    """Several samples share a tile, so some of its rows start after others have stopped."""
    samples = (3, (4, 4), 2), (1,), (140, (5, 6), 30), (2, (3, 3), 1), (5,)
    places, origins = (x.expand(2, -1) for x in packed(*samples, scheme=scheme))
    index = torch.arange(places.shape[1], device=DEVICE)
    real = torch.stack([index >= 2, index < len(index) - 3])
    own = places - origins
    visible = (origins[..., None] == origins[:, None]) & (own[:, None] <= own[..., None])
    if window is not None and window.chunked:
        visible &= own[..., None] // window.size == own[:, None] // window.size
    elif window is not None:
        visible &= own[..., None] - own[:, None] < window.size
    keys = Keys(places, real, origins=origins)
    assert_plan(backend, keys, window, visible & real[:, None], n_queries, dtype)


@every_backend
@pytest.mark.parametrize(
    ("n_queries", "dtype"), [(12, torch.float16), (None, torch.float32)], ids=["decode", "training"]
)
@pytest.mark.parametrize("window", [Window(5), Window(40, chunked=True)], ids=str)
@pytest.mark.parametrize("unbounded", [False, True], ids=["bounded", "unbounded"])
def test_blocks_that_see_themselves_whole_under_a_window(
    backend, n_queries, dtype, window, unbounded
):
    """A block is one level, but a window counts its tokens one by one."""
    places = torch.arange(100, device=DEVICE)[None]
    first, second = (places >= 30) & (places < 50), (places >= 85) & (places < 95)
    levels, real = places.masked_fill(first, 30).masked_fill(second, 85), places >= 3
    exempt = (first | second) & unbounded
    near = places.mT - places < window.size
    if window.chunked:
        near = places.mT // window.size <= places // window.size
    visible = (levels <= levels.mT) & real & (near | (exempt.mT & (levels == levels.mT)))
    keys = Keys(levels, real, places=places, unbounded=exempt if unbounded else None)
    assert_plan(backend, keys, window, visible[None], n_queries, dtype)


@every_backend
@pytest.mark.parametrize(
    ("parts", "fork", "n_tokens", "window", "dtype"),
    [
        ((1,), 0, 1, None, torch.float32),
        ((100,), 99, 1, None, torch.float16),
        ((400,), 130, 1, Window(393), torch.bfloat16),
        ((400,), 130, 1, Window(200), torch.float32),
        ((5, (9, 9), 200), 90, 1, None, torch.float16),
        ((250,), 249, 250, None, torch.bfloat16),
        ((300,), 150, 200, Window(70), torch.float32),
        ((5, (9, 9), 60), 40, 146, None, torch.float16),
    ],
    ids=str,
)
def test_two_branches_share_the_keys_before_the_fork(backend, parts, fork, n_tokens, window, dtype):
    """The oracle has the tokens and then the twins, which are those of the last slots."""
    levels = image_positions(*parts)[0]
    index = torch.arange(len(levels), device=DEVICE)
    twinned = levels.argsort(stable=True)[fork:]
    token = torch.cat([index, twinned])
    is_twin = torch.arange(len(token), device=DEVICE) >= len(index)
    asks = token >= len(index) - n_tokens
    own, boosted = levels[token[asks], None], is_twin[asks][None]
    visible = (levels[token] <= own) & (own - levels[token] < (window or Window(999)).size)
    visible &= ~torch.isin(token, twinned) | (is_twin == boosted.T)
    keys = Keys(levels[None], index[None] >= 0, index[None] % 3)
    options = {"queries": token[asks][None], "window": window, "fork": Fork(fork, boosted)}
    plan = keys.plan(boosted, sort=not keys.is_sorted(), **options)
    columns = torch.cat([spread(index, fork), spread(index[fork:], fork) + 1])

    def ours(q, k, v, gains=None, biases=None):
        room = (1, 2, len(token) + 9, k.shape[3])
        k, v = (x.new_full(room, torch.nan).index_copy(2, columns, x) for x in (k, v))
        return ops.attend(Call(q, k, v, plan, 0.2, gains, biases=biases), backend)

    def eager(q, k, v, gains, biases):
        g, b = (of_pairs(table, token % 3, boosted, q) for table in (gains, biases))
        return dense_attention(q, k, v, visible, g, 0.2, b=b)

    tables = {name: table.detach() for name, table in learned(1, 4, 2).items()}
    qkv = make_qkv(int(asks.sum()), len(token), heads=(4, 2), dtype=dtype)
    assert_agree(ours, eager, qkv, **tables)
    if backend == "torch":  # which has a path of its own for a short call without tables
        assert_agree(ours, lambda *qkv: dense_attention(*qkv, visible, None, 0.2), qkv)


@every_backend
@pytest.mark.parametrize(("n_queries", "n_keys"), [(1, 9), (2, 300), (16, 40), (70, 90)])
def test_a_call_stores_its_fresh_keys_and_nothing_else(backend, n_queries, n_keys):
    q, k, v = make_qkv(n_queries, n_keys, batch=2, heads=(4, 2))
    index, old = torch.arange(n_keys, device=DEVICE).expand(2, -1), n_keys - n_queries
    plan = Keys(index, index >= 0).plan(index[:, old:] < 0, sort=False)
    cache = torch.full((2, 2, 2, n_keys + 3, 32), torch.nan, device=DEVICE)
    cache[..., :old, :] = torch.stack([k, v])[..., :old, :]
    fresh = Fresh(k[:, :, old:], v[:, :, old:], index[0, old:])
    out = ops.attend(Call(q, *cache, plan, 0.2, fresh=fresh), backend)

    visible = index[0] <= index[0, old:, None]
    assert_close(out, dense_attention(q.double(), k.double(), v.double(), visible, None, 0.2))
    assert torch.equal(cache[..., :n_keys, :], torch.stack([k, v]))
    assert cache[..., n_keys:, :].isnan().all()


@each_backend
@pytest.mark.parametrize("n_keys", [20, 200])
def test_the_sums_are_the_weights_on_each_label_after_the_boost(backend, n_keys):
    q, k, v = make_qkv(1, n_keys, heads=(4, 2))
    index, boosted = torch.arange(n_keys, device=DEVICE), tensor([[True]])
    labels = index % SUMMED_LABELS
    plan = Keys(index[None], index[None] >= 0, labels[None]).plan(boosted, sort=False)
    gains, biases = tensor([0.5, 0.9, 0.0]), learned(1, 4, 3)["biases"].detach()
    out, sums = ops.attend_with_sums(Call(q, k, v, plan, 0.2, gains, biases=biases), backend)

    q, k, v = q.double(), k.double(), v.double()
    g, b = (of_pairs(table, labels, boosted, q) for table in (gains[None, None], biases))
    one_hot = torch.nn.functional.one_hot(labels).double().expand(1, 2, -1, -1)
    for actual, values in ((out, v), (sums, one_hot)):
        assert_close(actual, dense_attention(q, k, values, index[None] >= 0, g, 0.2, b=b))

"""What only models ask of the backends: packed samples, other windows, and the boosted tail."""

import pytest
import torch

from tests.support.devices import DEVICE, each_backend, each_dtype, needs_triton
from tests.support.parity import assert_agree, image_positions, learned, make_qkv, tensor
from tvai_mca import ops
from tvai_mca.plan import SUMMED_LABELS, Call, Keys, Plan, Window, make_rows
from tvai_mca.reference import dense_attention
from tvai_mca.testing import assert_close

every_backend = pytest.mark.parametrize(
    "backend", ["reference", "torch", pytest.param("triton", marks=needs_triton)]
)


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
@each_dtype
@pytest.mark.parametrize(
    ("start", "fork", "stop"),
    [(0, 0, 1), (0, 99, 100), (7, 130, 400), (200, 130, 400), (0, 5, 300)],
)
def test_twin_rows_share_the_prompt_and_keep_their_own_tails(backend, dtype, start, fork, stop):
    """Keys are the plain branch's, unwritten room, then the boosted branch's from the fork on."""
    capacity = stop + 9
    q, k, v = make_qkv(2, capacity + stop - fork, batch=2, heads=(6, 2), dtype=dtype)
    index = torch.arange(k.shape[2], device=DEVICE)
    slot = torch.where(index < capacity, index, index - capacity + fork)
    labels = (index[:capacity] % 3).expand(2, -1).int().contiguous()
    rows = make_rows(*map(tensor, ([[start]] * 2, [[stop]], [[0, 1]], [[stop, fork]])))
    in_branch = torch.stack([index < stop, (index < fork) | (index >= capacity)])
    tables = {name: table.detach() for name, table in learned(1, 6, 2).items()}

    def ours(q, k, v, gains, biases):
        k, v = k.clone(), v.clone()
        k[:, :, stop:capacity] = v[:, :, stop:capacity] = torch.nan
        tails = {"tail_k": k[:, :, capacity:], "tail_v": v[:, :, capacity:]}
        call = Call(q, k, v, Plan(rows, labels=labels), 0.2, gains, **tails, biases=biases)
        return ops.attend(call, backend)

    def eager(q, k, v, gains, biases):
        g, b = (of_pairs(table, slot % 3, tensor([[0, 1]]), q) for table in (gains, biases))
        return dense_attention(q, k, v, in_branch & (slot >= start), g, 0.2, b=b)

    assert_agree(ours, eager, (q, k, v), **tables)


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

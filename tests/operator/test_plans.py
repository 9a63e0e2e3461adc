"""What only models ask of the backends: sliding windows, soft caps and the boosted tail."""

import pytest
import torch

from tests.support.devices import DEVICE, each_backend, each_dtype
from tests.support.parity import assert_agree, image_positions, make_qkv, tensor
from tvai_mca import ops
from tvai_mca.plan import Call, Keys, Plan, Window, make_rows
from tvai_mca.reference import dense_attention

pytestmark = [each_backend, each_dtype]
GAINS = [0.5, 0.93]


@pytest.mark.parametrize(("n_queries", "grad"), [(1, False), (None, True)])
@pytest.mark.parametrize(("window", "softcap"), [(4, None), (150, 1.5), (999, 50.0)])
def test_window_and_soft_cap(backend, dtype, n_queries, grad, window, softcap):
    positions = image_positions(70, (7, 8), 150)
    n_keys = positions.shape[1]
    n_queries, index = n_queries or n_keys, torch.arange(n_keys, device=DEVICE)[None]
    real, labels, own = index >= 3, index % 3, positions[:, -n_queries:]
    boosted = index[:, -n_queries:] >= n_keys - 2
    plan = Keys(positions, real, labels).plan(boosted, sort=True, window=Window(window))
    distance = own[..., None] - positions
    visible, g = real & (distance >= 0) & (distance < window), tensor([0, *GAINS])[labels]
    assert_agree(
        lambda *qkv: ops.attend(Call(*qkv, plan, 0.3, tensor(GAINS), softcap=softcap), backend),
        lambda q, k, v: dense_attention(
            q, k, v, visible, (boosted[..., None] * g).to(q.dtype), 0.3, softcap
        ),
        make_qkv(n_queries, n_keys, dtype=dtype),
        grad,
    )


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
    g = tensor([0, *GAINS])[slot % 3] * tensor([[0], [1]])

    def twins(q, k, v):
        k[:, :, stop:capacity] = v[:, :, stop:capacity] = torch.nan
        call = Call(q, k, v, Plan(rows, labels=labels), 0.2, tensor(GAINS))
        return ops.attend(
            call._replace(tail_k=k[:, :, capacity:], tail_v=v[:, :, capacity:]), backend
        )

    assert_agree(
        lambda q, k, v: twins(q, k.clone(), v.clone()),
        lambda q, k, v: dense_attention(q, k, v, in_branch & (slot >= start), g.to(q.dtype), 0.2),
        (q, k, v),
    )

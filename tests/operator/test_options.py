"""The window, the soft cap, the log-sum-exp, and a layout that the batch shares."""

import sys

import pytest
import torch

import tvai_mca
from tests.support.devices import DEVICE, each_backend, each_dtype
from tests.support.parity import (
    assert_parity,
    image_positions,
    learned,
    make_qkv,
    tensor,
    two_segments,
)
from tvai_mca.plan import Keys
from tvai_mca.testing import assert_close


@each_backend
@pytest.mark.parametrize(("n_queries", "grad"), [(1, False), (None, True)])
@pytest.mark.parametrize(
    ("window", "softcap", "dtype"),
    [(4, None, torch.float32), (150, 1.5, torch.float16), (sys.maxsize, 50.0, torch.bfloat16)],
)
def test_window_and_soft_cap(backend, n_queries, grad, window, softcap, dtype):
    positions = image_positions(70, (7, 8), 150) - 9
    n_keys = positions.shape[1]
    key_mask, boost_from = torch.arange(n_keys, device=DEVICE)[None] >= 3, tensor([n_keys - 2])
    layout, _ = two_segments(n_keys, positions=positions, key_mask=key_mask, boost_from=boost_from)
    qkv = make_qkv(n_queries or n_keys, n_keys, dtype=dtype)
    assert_parity(backend, *qkv, layout, window=window, softcap=softcap, **learned(2), grad=grad)


@each_backend
@pytest.mark.parametrize("softcap", [0.1, 4.0, 50.0, 1e6])
def test_any_soft_cap_keeps_float32_accuracy(backend, softcap):
    assert_parity(backend, *make_qkv(20, 40), *two_segments(40), softcap=softcap, grad=True)


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_a_window_counts_the_token_itself(backend):
    q, k, _ = make_qkv(5, 5, heads=(1, 1), dim=5)
    v = torch.eye(5, device=DEVICE)[None, None]
    weights = tvai_mca.attention(q, k, v, window=3, backend=backend)
    assert (weights[0, 0] > 0).sum(dim=1).tolist() == [1, 2, 3, 3, 3]


def test_layers_with_and_without_a_window_plan_once_each(monkeypatch):
    planned, plan = [], Keys.plan
    monkeypatch.setattr(Keys, "plan", lambda *a, **kw: planned.append(kw) or plan(*a, **kw))
    qkv, arguments = make_qkv(20, 20), two_segments(20)
    for window in (None, 4, 9) * 2:
        assert_parity("torch", *qkv, *arguments, window=window)
    assert len(planned) == 3


@each_backend
@each_dtype
@pytest.mark.parametrize(("n_queries", "grad"), [(2, False), (2, True), (None, True)])
def test_log_sum_exp(backend, dtype, n_queries, grad):
    """Rows are sorted by level inside, and the first entry's last two see nothing."""
    positions = image_positions(5, (8, 8), 3).flip(1)
    n_keys = positions.shape[1]
    key_mask = torch.arange(n_keys, device=DEVICE) < tensor([[n_keys - 2], [n_keys]])
    layout, _ = two_segments(
        n_keys, positions=positions, key_mask=key_mask, boost_from=tensor([60])
    )
    qkv = make_qkv(n_queries or n_keys, n_keys, batch=2, dtype=dtype)
    _, lse, *_ = assert_parity(backend, *qkv, layout, **learned(2), return_lse=True, grad=grad)
    assert lse.dtype == torch.float32
    assert lse[0, :, -2:].isneginf().all()
    assert lse[1].isfinite().all()


@each_backend
@pytest.mark.parametrize("n_queries", [1, 20])
def test_the_log_sum_exp_joins_attention_over_two_sets_of_keys(backend, n_queries):
    """The second set starts after some of the queries, whose share of it is therefore zero."""
    qkv, early = make_qkv(n_queries, 300, heads=(1, 1)), torch.arange(300, device=DEVICE) < 290
    layouts = (tvai_mca.Layout(key_mask=mask[None]) for mask in (early, ~early))
    parts = (tvai_mca.attention(*qkv, own, backend=backend, return_lse=True) for own in layouts)
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    joined = (lses.softmax(dim=0)[..., None] * outs).sum(dim=0)
    assert_close(joined, tvai_mca.attention(*(x.double() for x in qkv), backend="reference"))


@each_backend
def test_no_gradient_enters_through_a_row_that_sees_nothing(backend):
    qkv = [x.requires_grad_() for x in make_qkv(20, 20)]
    layout = tvai_mca.Layout(key_mask=torch.arange(20, device=DEVICE)[None] >= 3)
    _, lse = tvai_mca.attention(*qkv, layout, backend=backend, return_lse=True)
    gradients = torch.autograd.grad(lse.square().sum(), qkv)
    assert all(x.isfinite().all() for x in gradients)
    assert gradients[0][:, :, 3:].all()


@each_backend
@pytest.mark.parametrize("n_queries", [1, 20])
def test_a_layout_of_one_entry_serves_a_batch(backend, n_queries):
    positions = image_positions(2, (4, 4), 2)
    fields = {"positions": positions, "key_mask": positions > 0, "boost_from": tensor([15])}
    repeated = {name: torch.cat([field] * 3) for name, field in fields.items()}
    qkv = make_qkv(n_queries, 20, batch=3)
    (shared,) = assert_parity(backend, *qkv, *two_segments(20, 1, **fields))
    (each,) = assert_parity(backend, *qkv, *two_segments(20, 3, **repeated))
    assert torch.equal(shared, each)

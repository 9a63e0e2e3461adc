"""Gains and biases for each head, and their gradients."""

import pytest
import torch

import tvai_mca
from tests.support.devices import DEVICE, each_backend
from tests.support.parity import (
    assert_parity,
    image_positions,
    learned,
    make_qkv,
    make_rotary,
    tensor,
    two_segments,
)
from tvai_mca.chunked import decode, prefill
from tvai_mca.testing import assert_close
from tvai_mca.testing.parity import upstream


@each_backend
@pytest.mark.parametrize(
    ("n_queries", "grad", "dtype"),
    [
        (1, False, torch.float32),
        (1, False, torch.bfloat16),
        (5, True, torch.float32),
        (5, True, torch.float16),
        (70, False, torch.float16),
        (None, True, torch.bfloat16),
    ],
    ids=str,
)
def test_every_head_and_entry_has_its_own(backend, dtype, n_queries, grad):
    positions = image_positions(9, (9, 10), 40)
    n_keys = positions.shape[1]
    key_mask = torch.arange(n_keys, device=DEVICE) >= tensor([[0], [6]])
    boost_from = tensor([n_keys - 3, 60])
    layout, _ = two_segments(n_keys, positions=positions, key_mask=key_mask, boost_from=boost_from)
    qkv = make_qkv(n_queries or n_keys, n_keys, batch=2, heads=(4, 2), dtype=dtype)
    rotary = make_rotary(n_keys, 16, dtype=dtype)
    results = assert_parity(backend, *qkv, layout, rotary=rotary, **learned(2, 4, 2), grad=grad)
    assert len(results) == (6 if grad else 1)


@each_backend
@pytest.mark.parametrize(("n_queries", "grad"), [(2, False), (20, True)])
@pytest.mark.parametrize(
    ("gains", "biases"),
    [
        ((2,), (1, 2, 2)),
        ((1, 2, 2), (2,)),
        ((2, 2), None),
        (None, (2, 2)),
        (None, (2, 2, 2)),
        ((1, 2), (2, 2)),
    ],
    ids=str,
)
def test_any_two_shapes(backend, n_queries, grad, gains, biases):
    """B, H and S are all 2, so that no axis can pass for another."""
    shapes = {"gains": gains, "biases": biases}
    tables = {name: learned(*shape)[name] for name, shape in shapes.items() if shape}
    layout, _ = two_segments(30, boost_from=tensor([20]))
    qkv = make_qkv(n_queries, 30, batch=2, heads=(2, 2), dtype=torch.float16)
    assert_parity(backend, *qkv, layout, **tables, grad=grad)


@each_backend
def test_a_decode_tile_that_holds_many_heads(backend):
    qkv = make_qkv(3, 150, heads=(14, 2), dtype=torch.bfloat16)
    assert_parity(
        backend, *qkv, two_segments(150, boost_from=tensor([148]))[0], **learned(1, 14, 2)
    )


@each_backend
@pytest.mark.parametrize("name", ["gains", "biases"])
@pytest.mark.parametrize("n_queries", [3, 40])
def test_a_table_alone_may_require_a_gradient(backend, name, n_queries):
    qkv, (layout, _) = make_qkv(n_queries, 40), two_segments(40, boost_from=tensor([30]))
    tables = {n: t.requires_grad_(n == name) for n, t in learned(1, 2, 2).items()}
    rotary = make_rotary(40, 16)
    *_, expected = assert_parity(backend, *qkv, layout, rotary=rotary, **tables, grad=True)
    out = tvai_mca.attention(*qkv, layout, rotary=rotary, backend=backend, **tables)
    out.backward(upstream(*qkv[:2], rotary))
    assert expected.all()
    assert torch.equal(tables[name].grad, expected)


@each_backend
def test_16_bit_inputs_give_table_gradients_of_float32_accuracy(backend):
    qkv = make_qkv(40, 150, dtype=torch.bfloat16)
    layout, _ = two_segments(150, boost_from=tensor([0]))
    tables, d_out = learned(1, 2, 2), upstream(*qkv[:2])

    def gradients(backend, dtype):
        out = tvai_mca.attention(*(x.to(dtype) for x in qkv), layout, backend=backend, **tables)
        return torch.stack(torch.autograd.grad(out, list(tables.values()), d_out.to(dtype)))

    exact = gradients("reference", torch.float64)
    assert_close(gradients(backend, torch.bfloat16), exact.double())


@each_backend
def test_segments_and_entries_that_no_boosted_row_sees_get_no_gradient(backend):
    segments = tensor([[[0, 4], [9, 9], [4, 30]]])
    key_mask = torch.arange(30, device=DEVICE)[None] >= 4
    layout = tvai_mca.Layout(segments, boost_from=tensor([0, 30]), key_mask=key_mask)
    q, k, v = make_qkv(30, 30, batch=2)
    k, v = (x.masked_fill(~key_mask[..., None], torch.nan) for x in (k, v))
    *_, d_gains, d_biases = assert_parity(backend, q, k, v, layout, **learned(2, 2, 3), grad=True)
    assert d_gains[0, :, 2].all()
    for gradient in (d_gains, d_biases):
        assert not gradient[1].any()
        assert not gradient[0, :, :2].any()


@each_backend
def test_many_segments_over_many_keys(backend):
    starts = 16 * torch.randperm(70, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    segments = torch.stack([starts, starts + starts % 17], dim=1)[None]
    qkv = make_qkv(2, 1120, heads=(1, 1), dtype=torch.float16)
    assert_parity(backend, *qkv, tvai_mca.Layout(segments), **learned(70), grad=True)


@pytest.mark.parametrize(("n_queries", "grad"), [(2, False), (20, True)])
@pytest.mark.parametrize("shape", [(2,), (2, 2), (1, 4, 2), (2, 4, 2)], ids=str)
def test_the_torch_backend_cuts_the_tables_with_the_heads(monkeypatch, n_queries, grad, shape):
    monkeypatch.setattr(prefill, "_PIECE", 1)
    monkeypatch.setattr(decode, "_PIECE", 1)
    qkv = make_qkv(n_queries, 30, batch=2, heads=(4, 2), dtype=torch.bfloat16)
    assert_parity("torch", *qkv, two_segments(30)[0], **learned(*shape), grad=grad)


def test_finite_differences_agree():
    qkv = make_qkv(18, 20, dim=4, dtype=torch.float64)
    layout, _ = two_segments(20, boost_from=tensor([10]))

    def attend(gains, biases):
        return tvai_mca.attention(
            *qkv, layout, gains, backend="torch", biases=biases, softcap=2.0, return_lse=True
        )

    assert torch.autograd.gradcheck(attend, [t.double() for t in learned(1, 2, 2).values()])

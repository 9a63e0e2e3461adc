"""Each backend against the float64 reference, on inputs that break similar software."""

import pytest
import torch

import tvai_mca
from tests.support.devices import DEVICE, each_backend, each_dtype, needs_gpu
from tests.support.parity import (
    assert_parity,
    image_positions,
    learned,
    make_qkv,
    make_rotary,
    randn,
    tensor,
    two_segments,
)
from tvai_mca.reference import eager_attention
from tvai_mca.testing import assert_close

pytestmark = each_backend
each_pass = pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])


@each_dtype
@pytest.mark.parametrize(("n_queries", "grad"), [(1, False), (70, False), (None, True)])
def test_everything_at_once(backend, dtype, n_queries, grad):
    positions = image_positions(9, (12, 13), 5, (4, 4), 14).expand(2, -1)
    n_keys = positions.shape[1]
    key_mask = torch.arange(n_keys, device=DEVICE) >= tensor([[0], [6]])
    layout, _ = two_segments(
        n_keys, 2, positions=positions, key_mask=key_mask, boost_from=tensor([n_keys - 1, 150])
    )
    qkv = make_qkv(n_queries or n_keys, n_keys, batch=2, dtype=dtype)
    gains = tensor([[0.5, 0.93], [-0.3, 1.5]])
    assert_parity(backend, *qkv, layout, gains, make_rotary(n_keys, 16, 2, dtype), 0.2, grad=grad)


@pytest.mark.parametrize("length", [1, 15, 17, 63, 65, 129, 577])
@each_pass
def test_lengths(backend, length, grad):
    qkv = make_qkv(length, length, heads=(1, 1), dtype=torch.float16)
    assert_parity(backend, *qkv, *two_segments(length), grad=grad)


def test_queries_are_the_last_tokens(backend):
    q, k, _ = make_qkv(2, 5, heads=(1, 1), dim=5)
    weights = tvai_mca.attention(q, k, torch.eye(5, device=DEVICE)[None, None], backend=backend)
    assert (weights[0, 0] > 0).sum(dim=1).tolist() == [4, 5]


@pytest.mark.parametrize("dim", [32, 64, 72, 80, 96, 128, 256])
@pytest.mark.parametrize(("n_queries", "grad"), [(1, False), (70, True)])
def test_head_sizes_with_rope(backend, dim, n_queries, grad):
    qkv = make_qkv(n_queries, 70, dim=dim, dtype=torch.bfloat16)
    assert_parity(backend, *qkv, *two_segments(70), make_rotary(70, dim), grad=grad)


@pytest.mark.parametrize("heads", [(12, 2), (28, 4), (71, 1)])
@pytest.mark.parametrize("n_queries", [1, 3])
def test_grouped_heads_in_decode(backend, heads, n_queries):
    qkv = make_qkv(n_queries, 300, heads=heads, dtype=torch.float16)
    assert_parity(backend, *qkv, *two_segments(300))


def test_left_padding(backend):
    q, k, v = make_qkv(200, 200, batch=2, heads=(2, 2), dim=64, dtype=torch.float16)
    key_mask = (torch.arange(200, device=DEVICE) >= 130).expand(2, -1)
    short, gains = two_segments(70, batch=2)
    layout = tvai_mca.Layout(segments=short.segments + 130, key_mask=key_mask)
    results = assert_parity(backend, q, k, v, layout, gains, grad=True)
    assert all((x[:, :, :130] == 0).all() for x in results)
    unpadded = (
        eager_attention(*(x[:, :, 130:].to(dtype) for x in (q, k, v)), short, gains)
        for dtype in (torch.float64, torch.float16)
    )
    assert_close(results[0][:, :, 130:], *unpadded)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(("n_queries", "grad"), [(1, False), (8, False), (8, True), (90, True)])
@pytest.mark.parametrize("holes", [False, True], ids=["ends", "holes"])
def test_nothing_in_padding_reaches_a_result(backend, dtype, n_queries, grad, holes):
    key_mask = torch.ones(2, 90, dtype=torch.bool, device=DEVICE)
    key_mask[0, :85] = key_mask[1, 70:] = False
    key_mask[1, 33] = not holes
    layout, gains = two_segments(90, 2, key_mask=key_mask, boost_from=tensor([0, 89]))
    q, k, v = make_qkv(n_queries, 90, batch=2, dtype=dtype)
    blind = (key_mask.cumsum(dim=1) == 0)[:, None, -n_queries:, None]
    hidden = ~key_mask[:, None, :, None]

    def run(fill, *arguments):
        qkv = q.masked_fill(blind, fill), k.masked_fill(hidden, fill), v.masked_fill(hidden, -fill)
        return assert_parity(backend, *qkv, layout, *arguments, grad=grad)

    for fill, arguments in ((torch.nan, ()), (torch.inf, (gains, make_rotary(90, 16)))):
        results = run(fill, *arguments)
        assert dtype == torch.float32 or all(map(torch.equal, results, run(0, *arguments)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_rounding_after_rope_does_not_turn_the_boosts_slope(backend, dtype):
    """A rotated q of (1 + 3u/4, 1) rounds to (1 + u, 1), which takes a score across zero."""
    u = torch.finfo(dtype).eps
    q, k, v = (torch.zeros(1, 1, n, 16, dtype=dtype, device=DEVICE) for n in (1, 20, 20))
    q[..., :3] = k.new_tensor([1, 1, 1])
    k[:, :, 1, :3] = k.new_tensor([1, -1, -7 / 8 * u])
    v[:, :, 1] = 1
    cos, sin = k.new_ones(1, 20, 2), k.new_zeros(1, 20, 2)
    sin[0, -1, 0] = -3 / 4 * u
    arguments = tvai_mca.Layout(tensor([[[1, 2]]])), tensor([0.5]), (cos, sin)

    def gradients(backend, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in (q, k)]
        out = tvai_mca.attention(*inputs, v.to(dtype), *arguments, backend=backend)
        return torch.autograd.grad(out.sum(), inputs)

    for actual, exact in zip(
        gradients(backend, dtype), gradients("reference", torch.float64), strict=True
    ):
        assert_close(actual, exact, exact.to(dtype))


@pytest.mark.parametrize("width", [2, 16])
def test_every_row_boosted_under_rope(backend, width):
    layout = tvai_mca.Layout(tensor([[[35, 157]]]), boost_from=tensor([0]))
    qkv = make_qkv(157, 157, heads=(3, 1), dim=16, dtype=torch.float16)
    rotary = make_rotary(157, width, dtype=torch.float16)
    assert_parity(backend, *qkv, layout, [1.0], rotary, grad=True)


@pytest.mark.parametrize(("n_queries", "grad"), [(1, False), (40, True)])
def test_batch_entry_that_is_all_padding(backend, n_queries, grad):
    key_mask = tensor([[False], [True]]).expand(2, 300)
    qkv = make_qkv(n_queries, 300, batch=2, dtype=torch.float16)
    results = assert_parity(backend, *qkv, *two_segments(300, 2, key_mask=key_mask), grad=grad)
    assert all((x[0] == 0).all() for x in results)


@pytest.mark.parametrize(("n_queries", "grad"), [(1, False), (50, True)])
def test_any_strides(backend, n_queries, grad):
    q = randn(2, n_queries, 4, 32, seed=1).transpose(1, 2)
    k = randn(2, 2, 100, 32, seed=2)[:, :, ::2]
    for v in (randn(2, 2, 32, 50).mT, randn(1, 1, 50, 64)[..., 1::2].expand(2, 2, -1, -1)):
        assert_parity(backend, q, k, v, *two_segments(50, batch=2), grad=grad)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("n_queries", [1, 20])
def test_offsets_past_32_bits(backend, axis, n_queries):
    small = randn(3, 3, 20, 16, dtype=torch.float16)
    strides = list(small.stride())
    strides[axis] = 2**31 // (small.shape[axis] - 1) + 4096
    # Only the pages under the view are ever touched.
    view = torch.empty_strided(small.shape, strides, dtype=small.dtype, device=DEVICE).copy_(small)
    actual = tvai_mca.attention(view[:, :, -n_queries:], view, view, backend=backend)
    expected = tvai_mca.attention(small[:, :, -n_queries:], small, small, backend=backend)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("n_queries", [1, 40])
def test_float16_scores_past_its_range(backend, n_queries):
    q, k, v = make_qkv(n_queries, 40, dim=128, dtype=torch.float16)
    assert_parity(backend, q + 100, k + 100, v, *two_segments(40))


@each_dtype
@pytest.mark.parametrize("size", [128, 8192, -8192])
@pytest.mark.parametrize(("n_queries", "grad"), [(1, False), (300, True)])
def test_huge_scores_pick_one_key(backend, dtype, size, n_queries, grad):
    """Each key's scores are far above the last one's, in masked and in unmasked tiles.

    The sizes are powers of two, so that the scores do not depend on the order of their sums.
    """
    q, k, v = make_qkv(n_queries, 300, heads=(1, 1), dim=128, dtype=dtype)
    lit = torch.arange(300, device=DEVICE)[:, None] // 3 >= torch.arange(128, device=DEVICE)
    q, k = torch.full_like(q, abs(size)), k.copy_(abs(size) * lit + min(size, 0))
    key_mask = torch.arange(300, device=DEVICE)[None] % 3 == 0
    for layout in (tvai_mca.Layout(key_mask=key_mask), tvai_mca.Layout()):
        inputs = [x.detach().requires_grad_(grad) for x in (q, k, v)]
        out = tvai_mca.attention(*inputs, layout, backend=backend)
        if layout.key_mask is not None:
            assert torch.equal(out, v[:, :, ::3].repeat_interleave(3, dim=2)[:, :, -n_queries:])
        gradients = torch.autograd.grad(out, inputs, torch.full_like(out, 1e-3)) if grad else ()
        assert all(x.isfinite().all() for x in (out, *gradients))


@pytest.mark.parametrize("gain", [1.0, 1.5])
@pytest.mark.parametrize("n_queries", [1, 32])
def test_no_gain_unmasks_a_key(backend, gain, n_queries):
    q, k, _ = make_qkv(n_queries, 32, heads=(1, 1))
    key_mask = torch.arange(32, device=DEVICE)[None] != 7
    layout = tvai_mca.Layout(tensor([[[0, 32]]]), boost_from=tensor([0]), key_mask=key_mask)
    v = torch.eye(32, device=DEVICE)[None, None]
    (weights,) = assert_parity(backend, q, k, v, layout, tensor([gain]))
    assert (weights[..., 7] == 0).all()
    assert (weights.triu(33 - n_queries) == 0).all()


def test_many_segments_in_any_order(backend):
    starts = 2 * torch.randperm(150, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    segments = torch.stack([starts, starts + starts % 3], dim=1)[None]
    gains = randn(150, seed=5) / 2
    assert_parity(backend, *make_qkv(20, 300), tvai_mca.Layout(segments), gains)


def test_gradients_are_deterministic(backend):
    layout, _ = two_segments(150, positions=image_positions(3, (12, 12), 3))
    qkv = make_qkv(150, 150, heads=(4, 2), dtype=torch.bfloat16)
    tables = learned(1, 4, 2)
    first, second = (assert_parity(backend, *qkv, layout, **tables, grad=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@needs_gpu
@each_dtype
@pytest.mark.parametrize("scheme", ["raster", "manhattan"])
@pytest.mark.parametrize(("n_queries", "grad"), [(1, False), (None, False), (None, True)])
@pytest.mark.parametrize(
    ("batch", "heads", "dim", "side"),
    [(4, (32, 32), 128, 24), (1, (28, 4), 128, 55), (2, (9, 3), 64, 33)],
)
def test_full_sizes(backend, dtype, scheme, n_queries, grad, batch, heads, dim, side):
    positions = image_positions(35, (side, side), 29, scheme=scheme).expand(batch, -1)
    n_keys = positions.shape[1]
    qkv = make_qkv(n_queries or n_keys, n_keys, batch, heads, dim, dtype)
    assert_parity(backend, *qkv, *two_segments(n_keys, batch, positions=positions), grad=grad)


@needs_gpu
@pytest.mark.parametrize(("n_queries", "grad"), [(1, False), (20, True)])
def test_more_heads_than_a_grid_axis_holds(backend, n_queries, grad):
    qkv = make_qkv(n_queries, 20, batch=2100, heads=(32, 32), dim=16, dtype=torch.float16)
    assert_parity(backend, *qkv, grad=grad)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("n_queries", [1, 200])
def test_gpu_that_is_not_current(backend, n_queries):
    qkv = make_qkv(n_queries, 200)
    actual = tvai_mca.attention(*(x.to("cuda:1") for x in qkv), backend=backend)
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(actual.to(DEVICE), tvai_mca.attention(*qkv, backend=backend))

"""The one rule for numerical parity, and inputs to apply it to."""

import torch

import tvai_mca
from tests.support.devices import DEVICE
from tvai_mca.reference import eager_attention


def assert_close(actual, exact, eager, name="output"):
    """Hold `actual` to float64's `exact`, given eager PyTorch's result in the same dtype.

    float32: within 1e-5 of the largest magnitude. 16-bit: within twice eager's error, plus one
    rounding of the largest magnitude. Inputs are of order 1, so magnitudes count from 1: a gradient
    that cancels to zero still carries the rounding of its terms.
    """
    assert actual.shape == exact.shape
    size = max(1.0, exact.abs().max().item())
    if actual.dtype == torch.float32:
        allowed = 1e-5 * size
    else:
        allowed = 2 * (eager - exact).abs().max().item() + torch.finfo(actual.dtype).eps / 2 * size
    error = (actual - exact).abs().max().item()
    assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def assert_parity(backend, q, k, v, layout=None, gains=None, rotary=None, scale=None, grad=False):
    """Check the operator's output, and with `grad` the three gradients. Returns them."""
    arguments = layout or tvai_mca.Layout(), gains, rotary, scale
    return assert_agree(
        lambda *qkv: tvai_mca.attention(*qkv, *arguments, backend=backend),
        lambda *qkv: eager_attention(*qkv, *arguments),
        (q, k, v),
        grad,
    )


def assert_agree(function, oracle, qkv, grad=False):
    """Hold a function of q, k and v to an eager one."""
    q = qkv[0]
    d_out = randn(*q.shape, dtype=q.dtype, seed=99)

    def run(runner, dtype):
        inputs = [x.detach().to(dtype).requires_grad_(grad) for x in qkv]
        out = runner(*inputs)
        gradients = torch.autograd.grad(out, inputs, d_out.to(dtype)) if grad else ()
        return out.detach(), *gradients

    actual, exact, eager = run(function, q.dtype), run(oracle, torch.float64), run(oracle, q.dtype)
    if not all(x.isfinite().all() for x in eager):  # float16 scores overflowed
        eager = run(oracle, torch.float32)
    for name, *results in zip(("output", "dq", "dk", "dv"), actual, exact, eager, strict=False):
        assert results[0].dtype == q.dtype
        assert_close(*results, name)
    return actual


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def make_qkv(n_queries, n_keys, batch=1, heads=(2, 1), dim=32, dtype=torch.float32):
    q = randn(batch, heads[0], n_queries, dim, dtype=dtype, seed=1)
    return q, *(randn(batch, heads[1], n_keys, dim, dtype=dtype, seed=seed) for seed in (2, 3))


def make_rotary(n_keys, width, batch=1, dtype=torch.float32):
    """Tables whose halves differ, so that a kernel cannot pass by assuming that they repeat."""
    angles = 3 * randn(batch, n_keys, width, seed=4)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def two_segments(n_keys, batch=1, **fields):
    """A layout with an image-like and a text-like segment, and gains for them."""
    middle = max(1, 2 * n_keys // 3)
    segments = tensor([[[1, middle], [middle, n_keys]]] * batch)
    return tvai_mca.Layout(segments=segments, **fields), tensor([0.5, 0.93])


def image_positions(*parts, scheme="manhattan"):
    """Positions (1, L) for runs of text, given as lengths, and images, given as (height, width)."""
    positions = []
    for part in parts:
        offsets = (
            range(part)
            if isinstance(part, int)
            else tvai_mca.grid_positions(*part, scheme).flatten().tolist()
        )
        start = max(positions, default=-1) + 1
        positions += [start + offset for offset in offsets]
    return tensor([positions])

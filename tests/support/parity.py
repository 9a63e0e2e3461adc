"""Inputs to apply the parity rule to."""

import torch

import tvai_mca
from tests.support.devices import DEVICE
from tvai_mca import testing
from tvai_mca.testing.parity import compare, require, upstream


def assert_parity(backend, *arguments, **options):
    """The public helper, with the backend first."""
    return testing.assert_parity(*arguments, backend=backend, **options)


def assert_agree(function, oracle, qkv, grad=False, **tables):
    """Hold a function of q, k, v and any tables to an eager one."""
    d_out = upstream(*qkv[:2]) if grad else None
    results, parities = compare(function, oracle, qkv, d_out, tables)
    require(parities)
    return results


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


def learned(*shape):
    """Gains and biases of this shape, as keywords. Both require a gradient."""
    gains, biases = randn(*shape, seed=5) / 2, randn(*shape, seed=6)
    return {"gains": gains.requires_grad_(), "biases": biases.requires_grad_()}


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

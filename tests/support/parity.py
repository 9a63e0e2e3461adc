"""Inputs to apply the parity rule to."""

import torch

import tvai_mca
from tests.support.devices import DEVICE
from tvai_mca import testing
from tvai_mca.testing.parity import compare, require, upstream


def assert_parity(backend, *arguments, grad=False):
    """The public helper, with the backend first."""
    return testing.assert_parity(*arguments, backend=backend, grad=grad)


def assert_agree(function, oracle, qkv, grad=False):
    """Hold a function of q, k and v to an eager one."""
    results, parities = compare(function, oracle, qkv, upstream(*qkv[:2]) if grad else None)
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

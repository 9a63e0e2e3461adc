"""Drawn shapes and layouts. `--draws 1000` draws many more."""

import torch

import tvai_mca
from tests.support.devices import each_backend
from tests.support.parity import assert_parity, learned, make_qkv, make_rotary, tensor
from tvai_mca.positions import SCHEMES


def up_to(rng, most, least=0):
    """An integer, often one of the ends."""
    return rng.choice([least, most, *(rng.randint(least, most) for _ in range(4))])


def positions(rng, n_keys):
    """Text and images in any scheme, or any integers at all."""
    if rng.random() < 0.5:
        return [rng.randint(-3, 40) for _ in range(n_keys)]
    row = []
    while len(row) < n_keys:
        shape = rng.randint(1, 9), rng.randint(1, 9)
        offsets = tvai_mca.grid_positions(*shape, rng.choice(list(SCHEMES)))
        row += (max(row, default=-1) + 1 + offsets).flatten().tolist()
    return row[:n_keys]


def key_mask(rng, n_keys):
    left, right = sorted(up_to(rng, n_keys) for _ in range(2))
    holes = [up_to(rng, n_keys) for _ in range(rng.randint(0, 2))]
    return [left <= j < right and j not in holes for j in range(n_keys)]


def segments(rng, n_keys, count):
    ends = sorted(up_to(rng, n_keys) for _ in range(2 * count))
    return rng.sample([ends[i : i + 2] for i in range(0, len(ends), 2)], count)


@each_backend
def test_any_call_equals_the_reference(backend, rng):
    batch, n_keys, count = (up_to(rng, most, least=1) for most in (2, 200, 3))
    n_queries = rng.choice([1, min(2, n_keys), n_keys, rng.randint(1, n_keys)])
    heads = rng.choice([(1, 1), (2, 2), (3, 1), (4, 2)])
    dim = rng.choice([2, 16, 24, 40])
    dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])

    def per_row(draw, chance=0.5):
        return tensor([draw() for _ in range(batch)]) if rng.random() < chance else None

    layout = tvai_mca.Layout(
        per_row(lambda: segments(rng, n_keys, count), chance=1),
        per_row(lambda: up_to(rng, n_keys)),
        per_row(lambda: positions(rng, n_keys)),
        per_row(lambda: key_mask(rng, n_keys)),
    )
    gains = per_row(lambda: rng.choices([0.0, 0.5, 1.0, -0.5, 1.5], k=count), chance=0.75)
    width = rng.choice([0, 2, dim])
    rotary = make_rotary(n_keys, width, rng.choice([1, batch]), dtype) if width else None
    qkv = make_qkv(n_queries, n_keys, batch, heads, dim, dtype)
    grad = rng.random() < 0.5
    options = {
        "gains": gains,
        "window": rng.choice([None, None, up_to(rng, n_keys, least=1)]),
        "softcap": rng.choice([None, None, None, 1.5, 50.0]),
        "return_lse": rng.random() < 0.25,
    }
    if rng.random() < 0.4:
        options |= learned(rng.choice([1, batch]), heads[0], count)
    assert_parity(backend, *qkv, layout, rotary=rotary, **options, grad=grad)

"""Drawn shapes and layouts. `--hypothesis-profile=long` draws many more."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import tvai_mca
from tests.support.devices import each_backend
from tests.support.parity import assert_parity, make_qkv, make_rotary, tensor
from tvai_mca.positions import SCHEMES


@st.composite
def positions(draw, n_keys):
    """Text and images in any scheme, or any integers at all."""
    if draw(st.booleans()):
        return draw(st.lists(st.integers(-3, 40), min_size=n_keys, max_size=n_keys))
    row = []
    while len(row) < n_keys:
        shape = draw(st.tuples(st.integers(1, 9), st.integers(1, 9)))
        offsets = tvai_mca.grid_positions(*shape, draw(st.sampled_from(list(SCHEMES))))
        row += (max(row, default=-1) + 1 + offsets).flatten().tolist()
    return row[:n_keys]


@st.composite
def key_mask(draw, n_keys):
    left, right = sorted(draw(st.tuples(*[st.integers(0, n_keys)] * 2)))
    holes = draw(st.sets(st.integers(0, n_keys), max_size=2))
    return [left <= j < right and j not in holes for j in range(n_keys)]


@st.composite
def segments(draw, n_keys, count):
    ends = sorted(draw(st.tuples(*[st.integers(0, n_keys)] * 2 * count)))
    return draw(st.permutations([ends[i : i + 2] for i in range(0, len(ends), 2)]))


@each_backend
@given(data=st.data())
def test_any_call_equals_the_reference(backend, data):
    draw = data.draw
    batch, n_keys, count = (draw(st.integers(1, most)) for most in (2, 200, 3))
    n_queries = draw(st.sampled_from([1, min(2, n_keys), n_keys]) | st.integers(1, n_keys))
    heads = draw(st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2)]))
    dim = draw(st.sampled_from([2, 16, 24, 40]))
    dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))

    def per_row(strategy, optional=True):
        if optional and draw(st.booleans()):
            return None
        return tensor([draw(strategy) for _ in range(batch)])

    layout = tvai_mca.Layout(
        per_row(segments(n_keys, count), optional=False),
        per_row(st.integers(0, n_keys)),
        per_row(positions(n_keys)),
        per_row(key_mask(n_keys)),
    )
    gains = per_row(st.tuples(*[st.sampled_from([0.0, 0.5, 1.0, -0.5, 1.5])] * count))
    width = draw(st.sampled_from([0, 2, dim]))
    rotary = make_rotary(n_keys, width, draw(st.sampled_from([1, batch])), dtype) if width else None
    qkv = make_qkv(n_queries, n_keys, batch, heads, dim, dtype)
    assert_parity(backend, *qkv, layout, gains, rotary, grad=draw(st.booleans()))

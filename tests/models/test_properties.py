"""Drawn prompts, settings and options. `--hypothesis-profile=long` draws many more."""

import functools

from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import apply, assert_matches_two_pass, assert_same, generate, oracle, ours
from tvai_mca.benchmarks.tiny_models import FAMILIES, GRID_FAMILIES, make_batch
from tvai_mca.benchmarks.two_pass import Method

gains = st.sampled_from([0.0, 0.3, 1.0, -0.5])
layers = st.sets(st.integers(0, 2)).map(tuple)
# Text on both sides of an image, so that two never join into one bidirectional block.
prompts = st.lists(st.sampled_from("1259"), min_size=1, max_size=3).map("I".join)
model_of = functools.cache(ours)


@given(data=st.data())
def test_generate_equals_the_two_pass_method(data):
    draw = data.draw
    family = draw(st.sampled_from([name for name in FAMILIES if name != "instructblip"]))
    rows = draw(st.lists(prompts, min_size=1, max_size=3))
    mca = family in GRID_FAMILIES and draw(st.booleans())
    gamma, start = draw(st.sampled_from([1.0, 1.2, 0.7])), draw(st.integers(0, 6))
    grids = FAMILIES[family][1] if mca else ()
    method = Method(draw(gains), draw(gains), gamma, draw(layers), draw(layers), start, grids)
    options = {"cache_implementation": draw(st.sampled_from([None, "static"]))}
    new_tokens, model, batch = draw(st.integers(1, 6)), model_of(family), make_batch(family, *rows)
    apply(model, method)
    output = generate(model, batch, new_tokens, **options)
    assert_matches_two_pass(output, oracle(family), batch, method)
    assert_same(generate(model, make_batch(family, *rows, side="right"), new_tokens), output)

"""Decoders with recurrent layers, in which each branch needs a state of its own."""

import pytest
import torch

from tests.models.test_contrast import two_pass_search
from tests.support.models import (
    BOOST,
    OLDEST,
    TVAI,
    WORDS_ONLY,
    assert_close,
    assert_matches_two_pass,
    assert_same,
    cache_of,
    compiled,
    continued,
    generate,
    oracle,
    ours,
    per_token,
)
from tvai_mca.benchmarks.tiny_models import make_batch, make_model
from tvai_mca.hf.compat import CACHE

pytestmark = pytest.mark.parametrize("family", ["qwen3_5", "lfm2_vl"])


def test_both_branches_states_follow_the_beams(family):
    batch, options = make_batch(family, "3I4", "2I1"), {"num_beams": 3}
    actual = generate(ours(family), batch, 7, **options)
    assert (actual.beam_indices.diff() != 0).any(), "the beams never swapped"
    assert_same(actual, two_pass_search(family, batch, TVAI, 7, **options))


@pytest.mark.parametrize("method", [BOOST, TVAI], ids=["boost", "contrast"])
@pytest.mark.parametrize("size", [2, 4])
def test_chunked_prefill(family, method, size):
    model, batch = ours(family, method), make_batch(family, "9", "5")
    if family == "qwen3_5" and OLDEST:  # in which the stock model fails too
        with pytest.raises(ValueError, match="cuts M-RoPE positions along the batch"):
            generate(model, batch, prefill_chunk_size=size)
        return
    assert_same(generate(model, batch, prefill_chunk_size=size), generate(model, batch))


@pytest.mark.slow
def test_compiled_steps(family):
    batch = make_batch(family, "3I4")
    output = generate(ours(family), batch, **compiled("aot_eager", fullgraph=False))
    assert_matches_two_pass(output, oracle(family), batch, TVAI)


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_forward(family):
    model, batch = ours(family), make_batch(family, "9")
    torch.compiler.reset()
    assert_close(*(own(**batch).logits for own in (torch.compile(model, backend="eager"), model)))


@torch.no_grad()
def test_a_hand_written_loop(family):
    model, batch = ours(family, BOOST), make_batch(family, "3I4")
    expected, output = generate(model, batch, **WORDS_ONLY), model(**batch, use_cache=True)
    for logits, token in zip(expected.logits, expected.sequences[0, -5:], strict=True):
        assert_close(output.logits[:, -1], logits)
        output = model(token.view(1, 1), **{CACHE: cache_of(output)})


def test_a_cache_that_stock_attention_filled(family):
    model, batch = ours(family), make_batch(family, "9")
    first = generate(make_model(family), batch, **WORDS_ONLY)
    turn = continued(batch, first.sequences, [7, 8])
    assert_same(generate(model, per_token(turn), **{CACHE: cache_of(first)}), generate(model, turn))


def test_what_a_state_cannot_do_is_refused(family):
    model, batch = ours(family), make_batch(family, "3I4")
    with pytest.raises(ValueError, match="on the left"):
        generate(model, make_batch(family, "3I4", "2I1", side="right"))
    with pytest.raises(ValueError, match="packed samples"):
        model(
            batch["input_ids"][:, -4:], position_ids=batch["input_ids"].new_tensor([[0, 1, 0, 1]])
        )
    first = generate(model, batch, **WORDS_ONLY)
    cache, turn = cache_of(first), per_token(continued(batch, first.sequences, [7]))
    turn["attention_mask"][0, -4] = 0
    with pytest.raises(ValueError, match="hides tokens"):
        generate(model, turn, **{CACHE: cache})
    cache.crop(-5)
    with pytest.raises(ValueError, match="cropped or interrupted"):
        generate(model, per_token(batch), **{CACHE: cache})

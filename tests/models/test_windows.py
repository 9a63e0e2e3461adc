"""A sliding-window layer keeps its window, and still gives what a whole cache would."""

import pytest
import torch

from tests.support.models import (
    BOOST,
    OFF,
    TVAI,
    assert_close,
    assert_matches_two_pass,
    assert_same,
    cache_of,
    compiled,
    continued,
    each_method,
    generate,
    oracle,
    ours,
    per_token,
)
from tvai_mca.benchmarks.tiny_models import IMAGE, make_batch, make_model
from tvai_mca.hf.compat import CACHE

WINDOW, LONG = 9, "9" * 30 + "I4"
WORDS_ONLY = {"suppress_tokens": [IMAGE]}


def columns(layer):
    """The tokens that a layer's memory has room for."""
    return layer.keys.untyped_storage().nbytes() // layer.keys[:, :, :1].nbytes


@pytest.mark.parametrize("method", [OFF, BOOST, TVAI], ids=["off", "boost", "contrast"])
@pytest.mark.parametrize("kind", [None, "static"])
def test_a_sliding_layer_holds_its_window_however_long_the_sequence(method, kind):
    batch = make_batch("gemma3", LONG, "2I1")
    output = generate(ours("gemma3", method), batch, 150, cache_implementation=kind)
    assert_matches_two_pass(output, oracle("gemma3"), batch, method)
    sliding, full, _ = cache_of(output).layers
    assert (sliding.keys.shape[2], full.keys.shape[2]) == (WINDOW - 1, 439)
    assert sliding.get_seq_length() == 439
    assert columns(sliding) <= 2 * (WINDOW + 16) + 64 * (method is TVAI)


@each_method
@pytest.mark.parametrize("side", ["left", "right"])
def test_three_turns_past_the_window(method, side):
    if side == "right" and method is TVAI:
        pytest.skip("a fresh run counts the padding that the first answer did not")
    model, batch = ours("gemma3", method), make_batch("gemma3", LONG, "2I1", side=side)
    output = generate(model, batch, 60, **WORDS_ONLY)
    for count in (40, 3):
        turn = continued(batch, output.sequences, [7, 8])
        output = generate(model, per_token(turn), count, **{CACHE: cache_of(output)}, **WORDS_ONLY)
        assert_same(output, generate(model, turn, count, **WORDS_ONLY))


@pytest.mark.parametrize("method", [OFF, BOOST, TVAI], ids=["off", "boost", "contrast"])
def test_a_second_turn_after_one_row_finished_early(method):
    model, batch = ours("gemma3", method), make_batch("gemma3", "3I4", "2I3")
    early = [lambda ids, scores: ids.new_tensor([0, 1]).bool()]
    first = generate(
        model, batch, 40, stopping_criteria=early, eos_token_id=1, suppress_tokens=[0, 1, IMAGE]
    )
    turn = continued(batch, first.sequences, [5, 6, 7])
    turn["attention_mask"] = (turn["input_ids"] > 0).long()
    second = generate(model, per_token(turn), **{CACHE: cache_of(first)})
    assert_matches_two_pass(second, oracle("gemma3"), turn, method)


def test_a_second_turn_that_runs_part_of_an_image_again():
    model, batch = ours("gemma3", BOOST), make_batch("gemma3", "8I8", "5I2", side="right")
    first = generate(model, batch, **WORDS_ONLY)
    turn = continued(batch, first.sequences, [7, 8])
    assert_same(generate(model, per_token(turn), **{CACHE: cache_of(first)}), generate(model, turn))


def test_beams_past_the_window():
    batch, options = make_batch("gemma3", "9I4"), {"num_beams": 3, "return_dict_in_generate": True}
    model = ours("gemma3")
    options |= {"num_return_sequences": 3, "output_logits": True}
    output = model.generate(**batch, max_new_tokens=50, **options)
    swaps, row = (output.beam_indices[:, 30:].diff() != 0).sum(dim=1).max(dim=0)
    assert swaps
    beams, tokens = output.beam_indices[row], output.sequences[row]
    followed = [step[beam][None] for step, beam in zip(output.logits, beams, strict=True)]
    forced = {"prefix_allowed_tokens_fn": lambda _, ids: [int(tokens[len(ids)])]}
    assert_close(followed, list(generate(model, batch, 50, **forced).logits))


@torch.no_grad()
def test_a_hand_written_loop_past_the_window():
    model, batch = ours("gemma3", BOOST), make_batch("gemma3", LONG)
    expected, output = generate(model, batch, 60, **WORDS_ONLY), model(**batch, use_cache=True)
    for logits, token in zip(expected.logits, expected.sequences[0, -60:], strict=True):
        assert_close(output.logits[:, -1], logits)
        output = model(token.view(1, 1), **{CACHE: cache_of(output)})
    assert columns(cache_of(output).layers[0]) <= 2 * (WINDOW + 16)


def test_evicted_caches_pass_to_and_from_stock_attention():
    model, stock, batch = ours("gemma3"), make_model("gemma3", "sdpa"), make_batch("gemma3", LONG)
    for filler, reader in ((model, stock), (stock, model)):
        first = generate(filler, batch, **WORDS_ONLY)
        turn = continued(batch, first.sequences, [7, 8])
        second = generate(reader, per_token(turn), **{CACHE: cache_of(first)})
        assert_same(second, generate(reader, turn))


def test_cropping_keeps_what_it_can_and_refuses_the_rest():
    model, batch = ours("gemma3"), make_batch("gemma3", LONG)
    first = generate(model, batch, 1)
    cache_of(first).crop(-1)
    assert_same(generate(model, per_token(batch), 1, **{CACHE: cache_of(first)}), first)
    cache_of(first).crop(-3)
    with pytest.raises(ValueError, match="sliding window has left"):
        generate(model, per_token(batch), 1, **{CACHE: cache_of(first)})


@pytest.mark.slow
def test_eviction_does_not_compile_the_step_again():
    graphs, batch = [], make_batch("gemma3", LONG)
    options = compiled(lambda graph, _: graphs.append(graph) or graph.forward)
    assert_matches_two_pass(
        generate(ours("gemma3"), batch, 120, **options), oracle("gemma3"), batch, TVAI
    )
    assert len(graphs) == 1

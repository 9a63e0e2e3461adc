"""Hand-written decode loops, whose steps are planned ahead for as long as nothing changes."""

import copy

import pytest
import torch

from tests.support.models import (
    BOOST,
    WORDS_ONLY,
    assert_close,
    assert_same,
    cache_of,
    continued,
    generate,
    ours,
    per_token,
    with_mca,
    with_tables,
)
from tvai_mca.benchmarks.tiny_models import make_batch
from tvai_mca.hf.compat import CACHE


def feed(model, cache, tokens, **keywords):
    """The logits after each of the tokens, (B, n)."""
    steps = [model(token[:, None], **{CACHE: cache}, **keywords).logits for token in tokens.T]
    return torch.cat(steps, dim=1)


@pytest.mark.parametrize(
    ("family", "method", "count"),
    [
        ("llava", with_tables(BOOST), 5),
        ("llava", with_mca(BOOST), 5),
        ("gemma3", BOOST, 40),
        *((family, BOOST, 5) for family in ("gemma4", "llama4", "qwen3_5", "qwen3_vl")),
    ],
)
@torch.no_grad()
def test_a_loop_equals_generate_and_leaves_a_cache_for_a_second_turn(family, method, count):
    model, batch = ours(family, method), make_batch(family, "3I4", "4I3")
    expected = generate(model, batch, count + 1, **WORDS_ONLY)
    cache = cache_of(model(**batch, use_cache=True))
    logits = feed(model, cache, expected.sequences[:, -count - 1 : -1])
    assert_close(logits, torch.stack(expected.logits[1:], dim=1))
    turn = continued(batch, expected.sequences, [7, 8])
    assert_same(generate(model, per_token(turn), 2, **{CACHE: cache}), generate(model, turn, 2))


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_whatever_changes_in_a_loop_takes_effect(family):
    """With gradients on, no step is planned ahead."""
    model, batch = ours(family, BOOST), make_batch(family, "3I4", "2I1")
    tokens = torch.arange(2, 8, device=model.device).view(2, 3)

    def run():
        cache, mask = cache_of(model(**batch, use_cache=True)), batch["attention_mask"]
        for step, token in enumerate(tokens.repeat(1, 4).T):
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            mask[0, -1], mask[1, -6] = step != 3, step < 8
            given = {"attention_mask": mask.clone(), "position_ids": mask.sum(1, keepdim=True)}
            yield model(token[:, None], **{CACHE: cache}, **given).logits
        yield feed(model, cache, tokens, tvai={"beta": -1})
        yield feed(model, cache, tokens)
        cache.crop(-1)
        yield feed(model, cache, tokens)
        cache.reorder_cache(torch.tensor([1, 0]))
        yield feed(model, cache, tokens)

    expected = list(run())
    with torch.no_grad():
        assert_close(list(run()), expected)


@torch.no_grad()
def test_a_copy_goes_its_own_way_and_an_interrupted_step_counts_for_nothing():
    model, batch = ours("llava", BOOST), make_batch("llava", "3I4")
    cache, tokens = cache_of(model(**batch, use_cache=True)), batch["input_ids"][:, :3]
    feed(model, cache, tokens)
    other, last = copy.deepcopy(cache), model.model.language_model.layers[-1]
    with last.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        feed(model, cache, tokens + 1)
    assert_close(feed(model, cache, tokens), feed(model, other, tokens))


@pytest.mark.parametrize("method", [BOOST, with_mca(BOOST)], ids=["raster", "mca"])
def test_gradients_flow_through_a_loop(method):
    model, batch = ours("llava", method), make_batch("llava", "3I4")
    expected, cache = generate(model, batch, 4), cache_of(model(**batch, use_cache=True))
    logits = feed(model, cache, expected.sequences[:, -4:-1])
    assert_close(logits, torch.stack(expected.logits[1:], dim=1))
    logits[:, -1].sum().backward()
    assert model.model.multi_modal_projector.linear_1.weight.grad.any()

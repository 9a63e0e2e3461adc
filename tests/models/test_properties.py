"""Drawn prompts, settings and options."""

import dataclasses
import functools
import random

import torch
import transformers

from tests.support.devices import DEVICE
from tests.support.models import (
    SUPPORTED,
    TVAI,
    WITH_MCA,
    apply,
    assert_close,
    assert_matches_two_pass,
    assert_same,
    generate,
    oracle,
    ours,
)
from tvai_mca.benchmarks.tiny_models import FAMILIES, IMAGE, make_batch, make_model
from tvai_mca.benchmarks.two_pass import Method

VANISHING = dataclasses.replace(TVAI, alpha=1e-9, beta=1e-9)
model_of, stock_of = functools.cache(ours), functools.cache(make_model)


def draw_prompt(rng):
    """Text on both sides of an image, so that two never join into one bidirectional block."""
    return "I".join(rng.choices("1259", k=rng.randint(1, 3)))


def test_generate_equals_the_two_pass_method(rng):
    family = rng.choice([name for name in SUPPORTED if not FAMILIES[name].leading])
    rows = [draw_prompt(rng) for _ in range(rng.randint(1, 3))]
    method = Method(
        *rng.choices([0.0, 0.3, 1.0, -0.5], k=2),
        rng.choice([1.0, 1.2, 0.7]),
        *(tuple(rng.sample(range(3), rng.randint(0, 3))) for _ in range(2)),
        instruction_start=rng.randint(0, 6),
        grids=FAMILIES[family][1] if family in WITH_MCA and rng.random() < 0.5 else (),
        cutoff=rng.choice([0.1, 0.0, 0.6]),
    )
    options = {"cache_implementation": rng.choice([None, "static"])}
    new_tokens, model, batch = rng.randint(1, 6), model_of(family), make_batch(family, *rows)
    apply(model, method)
    output = generate(model, batch, new_tokens, **options)
    assert_matches_two_pass(output, oracle(family), batch, method)
    if family in WITH_MCA:  # some other families count padding, as stock does
        assert_same(generate(model, make_batch(family, *rows, side="right"), new_tokens), output)


def draw_processors(rng):
    """Options for each processor that greedy decoding can build, and some of a user's own."""

    def tokens(count):
        return rng.sample(range(2, IMAGE), count)

    grammar, noise = tokens(12), torch.tensor([rng.gauss(0, 4) for _ in range(64)], device=DEVICE)
    synthid = transformers.SynthIDTextWatermarkingConfig(ngram_len=2, keys=tokens(9))
    return [
        {"guidance_scale": 3.0},
        {"sequence_bias": {(token,): rng.uniform(-9, 9) for token in tokens(20)}},
        {"encoder_repetition_penalty": 4.0},
        {"repetition_penalty": rng.choice([0.3, 1.2, 3.0])},
        {"no_repeat_ngram_size": 1},
        {"encoder_no_repeat_ngram_size": 1},
        {"bad_words_ids": [[token] for token in tokens(30)]},
        {"min_length": 99, "eos_token_id": tokens(30)},
        {"min_new_tokens": 4, "eos_token_id": tokens(30)},
        {"prefix_allowed_tokens_fn": lambda row, ids: grammar[len(ids) % 3 :: 3]},
        {"forced_bos_token_id": 62},
        {"forced_eos_token_id": 63},
        {"remove_invalid_values": True, "suppress_tokens": tokens(30)},
        {"exponential_decay_length_penalty": (1, 3.0), "eos_token_id": tokens(1)},
        {"begin_suppress_tokens": tokens(50)},
        {"watermarking_config": transformers.WatermarkingConfig(bias=6.0)},
        {"watermarking_config": synthid},
        {"renormalize_logits": True},
        {"logits_processor": [lambda ids, scores: scores.add_(noise)]},
        {"logits_processor": [transformers.TypicalLogitsWarper(0.2)]},
    ]


def assert_greedy_is_stock(batch, options):
    model = model_of("llava", VANISHING)
    actual, expected = (generate(m, batch, 6, **options) for m in (model, stock_of("llava")))
    assert torch.equal(actual.sequences, expected.sequences), options
    assert_close(actual.logits, expected.logits)


def test_vanishing_gains_leave_greedy_decoding_stock_under_each_processor():
    for options in draw_processors(random.Random(0)):
        assert_greedy_is_stock(make_batch("llava", "3I4", "2I1"), options)


def test_vanishing_gains_leave_greedy_decoding_stock_under_any_processors(rng):
    drawn = rng.sample(draw_processors(rng), rng.randint(1, 4))
    options = {name: value for option in drawn for name, value in option.items()}
    assert_greedy_is_stock(make_batch("llava", draw_prompt(rng), draw_prompt(rng)), options)

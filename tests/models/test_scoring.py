"""Settings for one call, and scoring an answer with `boost_from`."""

import threading

import pytest
import torch

import tvai_mca
from tests.support.devices import DEVICE, each_backend
from tests.support.models import (
    BOOST,
    OFF,
    TVAI,
    assert_close,
    assert_matches_two_pass,
    assert_same,
    cache_of,
    continued,
    generate,
    keywords,
    oracle,
    ours,
    with_mca,
    with_tables,
)
from tvai_mca import lens
from tvai_mca.benchmarks.tiny_models import IMAGE, make_batch, make_model
from tvai_mca.hf.compat import CACHE

WORDS_ONLY = {"suppress_tokens": [0, IMAGE]}


@pytest.mark.parametrize("family", ["llava", "instructblip", "llama4"])
def test_settings_for_one_call_leave_the_models_own(family):
    model, batch = ours(family, BOOST), make_batch(family, "I4")
    before = tvai_mca.configure(model)
    assert_matches_two_pass(
        generate(model, batch, tvai={"gamma": 1.3}), oracle(family), batch, TVAI
    )
    stock = make_model(family)
    assert_same(generate(model, batch, tvai={"preset": "off"}), generate(stock, batch))
    assert_close(model(**batch, tvai={"preset": "off"}).logits, stock(**batch).logits)
    assert tvai_mca.configure(model) == before


def test_guidance_runs_with_the_calls_settings():
    batch = make_batch("llava", "3I4")
    options = {"guidance_scale": 2.0, "negative_prompt_ids": batch["input_ids"][:, -4:]}
    actual = generate(ours("llava"), batch, tvai={"preset": "off"}, **options)
    assert_same(actual, generate(make_model("llava"), batch, **options))


def test_threads_keep_their_own_settings_on_one_model():
    model, batch = ours("llava"), make_batch("llava", "3I4", "2I1")
    methods, outputs = [OFF, TVAI, with_mca(BOOST), with_tables(TVAI)], {}
    barrier = threading.Barrier(len(methods))

    def in_step(ids, scores):
        barrier.wait(timeout=60)
        return scores

    def run(i):
        outputs[i] = generate(model, batch, tvai=keywords(methods[i]), logits_processor=[in_step])

    threads = [threading.Thread(target=run, args=[i]) for i in range(len(methods))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i, method in enumerate(methods):
        assert_matches_two_pass(outputs[i], oracle("llava"), batch, method)


@pytest.mark.parametrize(
    ("tvai", "message"),
    [({"alfa": 1}, "alfa"), ({"alpha": "x"}, "alpha"), ("off", "dict"), ({"preset": 3}, "preset")],
)
def test_a_bad_setting_for_one_call_is_named(tvai, message):
    model, batch = ours("llava"), make_batch("llava", "3I4")
    for call in (model, model.generate):
        with pytest.raises((TypeError, ValueError), match=message):
            call(**batch, tvai=tvai)


def test_settings_for_one_call_need_our_attention():
    ours("llava")  # whose class is the same
    with pytest.raises(ValueError, match=r"not used by the model: \['tvai'\]"):
        generate(make_model("llava"), make_batch("llava", "3I4"), tvai={})


@each_backend
@pytest.mark.parametrize("method", [BOOST, with_mca(with_tables(BOOST))], ids=["raster", "mca"])
@torch.no_grad()
def test_each_row_has_its_own_boost_from(backend, method):
    model, prompts = ours("llava", method, backend), ("9I4", "2I")
    alone = [make_batch("llava", prompt) for prompt in prompts]
    answers = [generate(ours("llava", method), batch, 20, **WORDS_ONLY) for batch in alone]
    ids = torch.nn.utils.rnn.pad_sequence([own.sequences[0, :-1] for own in answers], True)
    last = torch.tensor([batch["input_ids"].shape[1] - 1 for batch in alone], device=DEVICE)
    batch = make_batch("llava", *prompts) | {"input_ids": ids, "attention_mask": ids > 0}
    logits = model(**batch, boost_from=last).logits
    for row, answer in enumerate(answers):
        assert_close(logits[row, last[row] :][:20], torch.cat(answer.logits))


@pytest.mark.parametrize("cached", [22, 23], ids=["all but the last", "the whole prompt"])
@torch.no_grad()
def test_scoring_from_a_cached_prompt(cached):
    model, batch = ours("llava", BOOST), make_batch("llava", "3I4")
    answer = generate(model, batch, 6, **WORDS_ONLY)
    ids = answer.sequences[:, :-1]
    cache = cache_of(model(ids[:, :cached], batch["pixel_values"], use_cache=True))
    logits = model(ids[:, cached:], boost_from=22, **{CACHE: cache}).logits
    assert_close(logits[0], torch.cat(answer.logits[cached - 22 :]))


@pytest.mark.parametrize("value", [-1, 23, 2.0, [1, 2, 3], [[1]]], ids=str)
def test_a_bad_boost_from_is_named(value):
    with pytest.raises(ValueError, match="boost_from"):
        ours("llava")(**make_batch("llava", "3I4"), boost_from=value)


def test_generate_takes_no_boost_from():
    with pytest.raises(ValueError, match="boost_from is for scoring"):
        generate(ours("llava"), make_batch("llava", "3I4"), boost_from=3)


@each_backend
@pytest.mark.parametrize("family", ["llava", "lfm2_vl"])
def test_the_lens_records_a_scored_answer_as_it_does_a_generated_one(backend, family):
    batch = make_batch(family, "3I4", "2I1")
    with lens.record(model := ours(family, BOOST)) as expected:
        answer = generate(model, batch, 19, **WORDS_ONLY)
    with lens.record(model := ours(family, BOOST, backend)) as actual:
        model(
            **continued(batch, answer.sequences[:, :-1]), boost_from=batch["input_ids"].shape[1] - 1
        )
    for name in ("tar", "var", "sink"):
        torch.testing.assert_close(
            getattr(actual, name), getattr(expected, name), atol=1e-5, rtol=0
        )

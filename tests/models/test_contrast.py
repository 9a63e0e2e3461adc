"""The order of a step: contrast, the user's processors, the cut-off, and then sampling."""

import dataclasses

import pytest
import torch
import transformers

import tvai_mca
from tests.support.models import (
    BOOST,
    PAI,
    TVAI,
    VCD,
    assert_close,
    assert_matches_two_pass,
    assert_same,
    compiled,
    generate,
    oracle,
    ours,
    with_mca,
)
from tvai_mca.benchmarks.tiny_models import make_batch, make_model
from tvai_mca.benchmarks.two_pass import TwoPass
from tvai_mca.hf.compat import CACHE


def two_pass_search(family, batch, method, new_tokens, **options):
    """Stock `generate` on the two-pass logits. It runs a user's processor where the cut-off is."""
    driver, reference = make_model(family), oracle(family)
    torch.manual_seed(1)  # for VCD's noise, and then for sampling
    two = TwoPass(reference, batch, method)

    def note_sequences(input_ids, inputs_embeds=None, **kwargs):
        two(input_ids)
        return type(driver).prepare_inputs_for_generation(driver, input_ids, **kwargs)

    def replace_logits(module, args, output):
        output["logits"] = two.logits[:, None]

    def cut_off(input_ids, scores):
        return scores.masked_fill(two.unlikely(scores - two.shift), -torch.inf)

    driver.prepare_inputs_for_generation = note_sequences
    driver.register_forward_hook(replace_logits)
    return generate(driver, batch, new_tokens, logits_processor=[cut_off], **options)


PENALTIES = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "sequence_bias": {(7,): 3.0}}
SAMPLING = {"do_sample": True, "temperature": 2.0, "top_k": 5, "top_p": 0.9, "typical_p": 0.95}
WATERMARK = {"watermarking_config": transformers.WatermarkingConfig(bias=4.0)}


@pytest.mark.parametrize(
    ("family", "method"),
    [
        pytest.param("llava", TVAI, id="llava"),
        pytest.param("llava", with_mca(PAI), id="llava-mca-pai"),
        pytest.param("smolvlm", with_mca(TVAI, "smolvlm"), id="smolvlm-mca"),
        pytest.param("smolvlm", VCD, id="smolvlm-vcd"),
        pytest.param("llava_next", TVAI, id="window"),
        pytest.param("llava_next", with_mca(TVAI, "llava_next"), id="window-mca"),
        pytest.param("llava_next", PAI, id="window-pai"),
        pytest.param("lfm2_vl", PAI, id="recurrent-pai"),
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 3, "cache_implementation": "static", **PENALTIES},
        {"num_return_sequences": 3, **PENALTIES, **SAMPLING, **WATERMARK},
        {"renormalize_logits": True, **PENALTIES},
    ],
    ids=["beams", "static-beams", "sampling", "processors"],
)
def test_search_follows_the_two_pass_scores(family, method, options):
    batch = make_batch(family, "3I4", "2I1")
    model, expected = ours(family, method), two_pass_search(family, batch, method, 7, **options)
    torch.manual_seed(1)
    actual = generate(model, batch, 7, **options)
    assert_same(actual, expected)
    if "num_beams" in options:
        assert (actual.beam_indices.diff() != 0).any(), "the beams never swapped"
        assert_close(actual.sequences_scores, expected.sequences_scores)


@pytest.mark.slow
def test_compiled_steps_keep_the_order():
    batch = make_batch("llava", "3I4", "2I1")
    actual = generate(ours("llava"), batch, 7, **PENALTIES, **compiled("aot_eager"))
    assert_same(actual, two_pass_search("llava", batch, TVAI, 7, **PENALTIES))


@pytest.mark.parametrize("cutoff", [0.0, 0.5, 1.0])
def test_cutoff_is_a_setting(cutoff):
    method, batch = dataclasses.replace(TVAI, cutoff=cutoff), make_batch("llava", "3I4")
    output = generate(ours("llava", method), batch)
    assert_matches_two_pass(output, oracle("llava"), batch, method)
    assert torch.cat(output.scores).isinf().any() == (cutoff > 0)


def test_logits_approach_the_boosted_models_as_gamma_approaches_one():
    near, batch = dataclasses.replace(TVAI, gamma=1 + 1e-6), make_batch("llava", "3I4")
    assert_close(*(generate(ours("llava", method), batch).logits for method in (near, BOOST)))


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}], ids=str)
def test_a_bias_lifts_a_token_over_the_cut_off(options):
    model, batch = ours("llava"), make_batch("llava", "3I4")
    worst = int(generate(model, batch, 1).logits[0].argmin())
    output = generate(model, batch, 3, sequence_bias={(worst,): 100.0}, **options)
    assert output.sequences[0, -3:].tolist() == [worst] * 3


@pytest.mark.parametrize("do_sample", [False, True])
def test_banning_all_that_pass_the_cut_off_leaves_the_best_of_the_rest(do_sample):
    model, batch = ours("llava"), make_batch("llava", "3I4")
    first = generate(model, batch, 1)
    passing = first.scores[0][0].isfinite()
    options = {"do_sample": True, "top_k": 1} if do_sample else {}
    ends = passing.nonzero().flatten().tolist()
    output = generate(model, batch, 1, min_new_tokens=1, eos_token_id=ends, **options)
    assert output.sequences[0, -1] == first.logits[0][0].masked_fill(passing, -torch.inf).argmax()


def test_a_temperature_given_as_a_processor_follows_the_cut_off_too():
    model, batch = ours("llava"), make_batch("llava", "3I4")
    ways = {"temperature": 3.0}, {"logits_processor": [transformers.TemperatureLogitsWarper(3.0)]}
    assert_close(*(generate(model, batch, 1, do_sample=True, **way).scores for way in ways))


def test_a_call_keeps_the_settings_that_it_began_with():
    model, batch = ours("llava"), make_batch("llava", "9", "5")
    expected = generate(model, batch)

    def turn_off(*_):
        tvai_mca.configure(model, preset="off", cutoff=0)

    model.lm_head.register_forward_hook(turn_off)
    assert_same(generate(model, batch, prefill_chunk_size=4), expected)
    assert_same(generate(model, batch), generate(make_model("llava"), batch))


def test_twins_of_cached_tokens_are_refused():
    """The image that ends one row has twins, and the other row has fewer new tokens."""
    model, batch = ours("llava", with_mca(TVAI)), make_batch("llava", "3I", "5", side="right")
    cache = transformers.DynamicCache()
    model(input_ids=batch["input_ids"][:, :3], **{CACHE: cache})
    with pytest.raises(ValueError, match="as many as any row's last block or image"):
        generate(model, batch, **{CACHE: cache})

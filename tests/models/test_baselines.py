"""PAI and VCD, whose second branch has its own prompt. test_families.py has each family."""

import dataclasses

import pytest
import torch
import transformers

import tvai_mca
from tests.support import smolvlm
from tests.support.devices import needs_triton
from tests.support.models import (
    BOOST,
    NAME,
    PAI,
    VCD,
    WORDS_ONLY,
    assert_matches_two_pass,
    assert_same,
    cache_of,
    compiled,
    continued,
    generate,
    keywords,
    oracle,
    ours,
    per_token,
    with_mca,
)
from tvai_mca.benchmarks.tiny_models import CLOSE, IMAGE, OPEN, make_batch, make_config
from tvai_mca.hf.compat import CACHE
from tvai_mca.hf.models.template import image_marks_of
from tvai_mca.method.branch import with_noise

each_baseline = pytest.mark.parametrize("method", [PAI, VCD], ids=["pai", "vcd"])


def seeded(*args, **options):
    torch.manual_seed(3)
    return generate(*args, **options)


def check(model, family, batch, method, new_tokens=4, **options):
    reference, output = oracle(family), seeded(model, batch, new_tokens, **options)
    torch.manual_seed(3)
    assert_matches_two_pass(output, reference, batch, method, image_marks_of(model.config))


@each_baseline
@pytest.mark.parametrize("mca", [False, True], ids=["raster", "mca"])
def test_images_anywhere(method, mca):
    method = with_mca(method) if mca else method
    model = ours("llava", method)
    for prompts in (("5I", "2I3I2", "I4", "6"), ("6", "1")):
        check(model, "llava", make_batch("llava", *prompts), method)


@each_baseline
def test_past_a_window_and_without_a_boost(method):
    method = dataclasses.replace(method, alpha=0, beta=0, gamma=2)
    check(ours("gemma3", method), "gemma3", make_batch("gemma3", "9I9", "2I1"), method, 40)


@needs_triton
def test_the_kernels():
    check(ours("llava", PAI, "triton"), "llava", make_batch("llava", "3I4", "2I1"), PAI, 2)


@pytest.mark.slow
def test_a_static_cache_compiles_each_step_whole():
    batch = make_batch("llava", "3I4", "2I1")
    check(ours("llava", PAI), "llava", batch, PAI, **compiled("eager"))


def test_a_right_padded_row_equals_its_solo_run():
    model = ours("llava", PAI)
    together = generate(model, make_batch("llava", "9I4", "2I1", side="right"))
    assert_same(together, generate(model, make_batch("llava", "2I1")), slice(1, 2))


def test_embeddings_in_place_of_ids():
    method, batch = dataclasses.replace(PAI, alpha=0, beta=0), make_batch("llava", "3I4", "2I1")
    model, expected = ours("llava", method), generate(ours("llava", method), batch)
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    assert_same(generate(model, batch), expected)


def test_a_language_model_fed_with_embeddings():
    model, ids = ours("llama", PAI), make_batch("llava", "3I4", "2I1")
    embeds = model.get_input_embeddings()(ids["input_ids"]).detach()
    batch = {"inputs_embeds": embeds, "image_mask": ids["input_ids"] == IMAGE}
    check(model, "llama", batch | {"attention_mask": ids["attention_mask"]}, PAI)


@each_baseline
def test_each_token_takes_one_forward_and_a_streamer_sees_it_once(method):
    model, batch, calls, streamed = ours("llava", method), make_batch("llava", "3I4"), [], []
    model.model.vision_tower.register_forward_hook(lambda *_: calls.append("tower"))
    model.lm_head.register_forward_hook(lambda _, args, out: calls.append(args[0].shape[:2]))
    streamer = transformers.generation.BaseStreamer()
    streamer.put, streamer.end = lambda ids: streamed.extend(ids.flatten().tolist()), lambda: None
    output = generate(model, batch, 3, streamer=streamer)
    assert calls == ["tower"] * (1 + (method is VCD)) + [(1, 2)] * 3
    assert streamed == output.sequences[0].tolist()


@each_baseline
@pytest.mark.parametrize("family", ["gemma3", "lfm2_vl"])
def test_hidden_states_and_the_cache_are_the_boosted_models(family, method):
    model, batch, boost = ours(family, method), make_batch(family, "9I2", "2I2"), keywords(BOOST)
    only_best = {"tvai": {"cutoff": 1}, "output_hidden_states": True, **WORDS_ONLY}
    first = generate(model, batch, 12, **only_best)
    alone = generate(model, batch, 12, **only_best | {"tvai": boost})
    torch.testing.assert_close(first.hidden_states, alone.hidden_states, atol=1e-4, rtol=0)
    turn = continued(batch, first.sequences, [7, 8])
    second = generate(model, per_token(turn), 3, tvai=boost, **{CACHE: cache_of(first)})
    assert_same(second, generate(model, turn, 3, tvai=boost))


def test_one_static_cache_serves_one_branch_and_then_two():
    model, batch = ours("llava", PAI), make_batch("llava", "3I4", "2I1")
    cache = transformers.StaticCache(model.config, max_cache_len=40)
    for tvai in ({"gamma": 1}, {}, {"against": "plain"}):
        cache.reset()
        actual = generate(model, batch, 3, tvai=tvai, **{CACHE: cache})
        assert_same(actual, generate(model, batch, 3, tvai=tvai))


def test_the_noise_is_that_of_step_500_and_follows_the_seed():
    """VCD's schedule leaves 0.863 of the signal there."""
    pixels = torch.ones(2, 2, 3, 100, 100)
    pixels[1, 1] = 0
    torch.manual_seed(0)
    noisy = with_noise(pixels)
    assert (noisy[0].mean(), noisy[0].std()) == pytest.approx((0.863, 0.505), abs=0.006)
    assert not noisy[1, 1].any(), "a padding image must stay one"
    assert not with_noise(pixels).equal(noisy)
    torch.manual_seed(0)
    assert with_noise(pixels).equal(noisy)


def test_an_images_frame_goes_with_it(tmp_path):
    assert {OPEN, CLOSE} <= set(image_marks_of(make_config("qwen2_5_vl")))
    auto = transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(smolvlm.save_tiny(tmp_path / "a"), attn_implementation=NAME)
    tvai_mca.configure(model, preset="pai")
    model.save_pretrained(tmp_path / "without the processor")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "without the processor")
    image = "<fake_token_around_image><row_1_col_1><image><global-img><fake_token_around_image>"
    tokenizer, marks = smolvlm.processor().tokenizer, image_marks_of(config)
    ids = tokenizer.encode(f"<|im_start|>User:{image}An image?<end_of_utterance>")
    kept = tokenizer.decode([token for token in ids if token not in marks])
    assert kept == "<|im_start|>User:An image?<end_of_utterance>"


def test_what_cannot_be_right_is_refused():
    model, batch = ours("llava", PAI), make_batch("llava", "3I4")
    text, cache = make_batch("llava", "9"), transformers.DynamicCache()
    model(input_ids=text["input_ids"][:, :3], **{CACHE: cache})
    for options in ({CACHE: cache}, {"prefill_chunk_size": 4}):
        with pytest.raises(ValueError, match="no filled cache and no prefill chunks"):
            generate(model, text, **options)
    with pytest.raises(ValueError, match="some text in every prompt"):
        generate(model, make_batch("llava", "I"))
    with pytest.raises(ValueError, match="under the lens"), tvai_mca.lens.record(model):
        generate(model, batch)
    embeds = model.get_input_embeddings()(batch["input_ids"])
    with pytest.raises(ValueError, match="already encoded"):
        generate(model, {"inputs_embeds": embeds}, tvai={"preset": "vcd"})

"""Turning our attention on and off, and what is refused."""

import copy
import pickle
import subprocess
import sys

import accelerate
import peft
import pytest
import torch
import transformers

import tvai_mca
from tests.support.devices import DEVICE
from tests.support.models import (
    NAME,
    OFF,
    TVAI,
    apply,
    assert_matches_two_pass,
    assert_same,
    cache_of,
    generate,
    oracle,
    ours,
    with_mca,
)
from tvai_mca import ops
from tvai_mca.benchmarks.tiny_models import DEPTH, IMAGE, make_batch, make_model
from tvai_mca.hf import families
from tvai_mca.hf.compat import CACHE


@pytest.fixture
def calls(monkeypatch):
    made, attend = [], ops.attend
    monkeypatch.setattr(ops, "attend", lambda *args: made.append(args[1]) or attend(*args))
    return made


@pytest.mark.parametrize("name", [NAME, {"text_config": NAME}], ids=["string", "dict"])
@pytest.mark.parametrize("when", ["loading", "later"])
def test_name_turns_every_text_layer_on_and_then_off(calls, name, when):
    model, batch = (
        make_model("llava", name if when == "loading" else "sdpa"),
        make_batch("llava", "3I4"),
    )
    if when == "later":
        model.set_attn_implementation(name)
    model(**batch)
    assert calls == ["triton" if DEVICE == "cuda" else "torch"] * DEPTH
    apply(model, TVAI)
    assert_matches_two_pass(generate(model, batch), oracle("llava"), batch, TVAI)

    calls.clear()
    model.set_attn_implementation("sdpa")
    assert_same(generate(model, batch), generate(make_model("llava", "sdpa"), batch))
    assert not calls
    model.set_attn_implementation(name)
    assert_matches_two_pass(generate(model, batch), oracle("llava"), batch, TVAI)


@pytest.mark.parametrize("first", ["transformers.modeling_utils", "tvai_mca"])
def test_either_import_order(first):
    program = (
        f"import {first}, sys, tvai_mca\n"
        f"assert ('transformers' in sys.modules) == {first != 'tvai_mca'}\n"
        "from transformers import AttentionInterface\n"
        "assert 'tvai_triton' in AttentionInterface()"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_other_models_get_no_hooks():
    model = make_model("llava", "sdpa")
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert "generate" not in vars(model)
    with pytest.raises(ValueError, match="does not run our attention"):
        tvai_mca.configure(model, alpha=0.1)


@pytest.mark.parametrize("family", ["llava", "llava_onevision", "smolvlm", "qwen2_5_vl"])
def test_towers_equal_the_stock_ones(family):
    batch = make_batch(family, "3I4")
    pixels = {k: v for k, v in batch.items() if k.startswith(("pixel", "image"))}
    features = [
        make_model(family, name).model.get_image_features(**pixels).pooler_output[0]
        for name in (NAME, "sdpa")
    ]
    assert torch.equal(*features)


@pytest.mark.parametrize("family", ["llava", "instructblip"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_whole_and_apart(family, clone):
    model, batch = ours(family), make_batch(family, "I4")
    twin = clone(model)
    apply(model, OFF)
    model.get_input_embeddings().weight.data.zero_()
    assert_matches_two_pass(generate(twin, batch), oracle(family), batch, TVAI)
    assert torch.equal(twin(**batch).logits, ours(family)(**batch).logits)


@pytest.mark.parametrize("family", ["llava", "instructblip"])
def test_peft_wrapper(family):
    lora = peft.LoraConfig(target_modules=["o_proj"])
    model, batch = peft.get_peft_model(make_model(family, NAME), lora), make_batch(family, "I4")
    apply(model.eval(), TVAI)
    assert_matches_two_pass(generate(model, batch), oracle(family), batch, TVAI)
    torch.testing.assert_close(model(**batch).logits, ours(family)(**batch).logits)


def test_device_map_with_an_offloaded_layer(tmp_path):
    ours("llava").save_pretrained(tmp_path)
    places = {"": DEVICE, "model.language_model.layers.1": "disk"}
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path, attn_implementation=NAME
    )
    model = accelerate.dispatch_model(
        model, places, main_device=DEVICE, offload_dir=tmp_path / "off"
    )
    batch = make_batch("llava", "3I4", "2I1")
    assert_matches_two_pass(generate(model, batch), oracle("llava"), batch, TVAI)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_map_over_two_gpus():
    places = {"": 0, "model.language_model.layers.1": 1}
    model, batch = accelerate.dispatch_model(ours("llava"), places), make_batch("llava", "3I4")
    assert_matches_two_pass(generate(model, batch), oracle("llava"), batch, TVAI)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2"])
def test_language_model_without_an_image_mask_is_stock(family):
    batch = make_batch("llava", "9", "4")
    model, stock = make_model(family, NAME), make_model(family)
    assert_same(generate(model, batch), generate(stock, batch))
    torch.testing.assert_close(*(m(**batch).logits[0] for m in (model, stock)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "llava"])
@pytest.mark.parametrize("method", [TVAI, with_mca(TVAI)], ids=["raster", "mca"])
def test_image_mask_names_the_image_among_embeddings(family, method):
    batch = make_batch("llava", "3I4", "2I1")
    embeds = torch.randn(*batch["input_ids"].shape, 32, device=DEVICE)
    batch = {
        "inputs_embeds": embeds,
        "attention_mask": batch["attention_mask"],
        "image_mask": batch["input_ids"] == IMAGE,
    }
    model = ours(family, method)
    assert_matches_two_pass(generate(model, batch), oracle(family), batch, method)
    unmarked = batch | {"image_mask": torch.zeros_like(batch["image_mask"])}
    assert not torch.allclose(model(**batch).logits[:, -1], model(**unmarked).logits[:, -1])


def test_a_missing_or_misfitting_image_mask_is_refused():
    model, ids = ours("llama", with_mca(TVAI)), make_batch("llava", "3I4")["input_ids"]
    with pytest.raises(ValueError, match="image_mask has shape"):
        model(ids[:, 2:], image_mask=ids == IMAGE)
    with pytest.raises(ValueError, match="no image_mask"):
        model(inputs_embeds=model.get_input_embeddings()(ids))
    with pytest.raises(ValueError, match="remove_unused_columns=False"):
        model.train()(ids)


def test_embeddings_are_searched_for_the_placeholder():
    model, batch = ours("llava"), make_batch("llava", "3I4")
    embeds = model.get_input_embeddings()(batch["input_ids"])
    by_embedding = {"inputs_embeds": embeds, "pixel_values": batch["pixel_values"]}
    assert_same(generate(model, by_embedding), generate(model, batch))
    with pytest.raises(ValueError, match="Pass image_mask"):
        model(inputs_embeds=embeds + 1)


def test_a_family_is_refused_until_it_is_registered(monkeypatch):
    monkeypatch.delitem(families.FAMILIES, "llava")
    with pytest.raises(ValueError, match="does not support llava models"):
        make_model("llava", NAME)
    model = make_model("llava", "sdpa")
    with pytest.raises(ValueError, match="does not support llava models"):
        model.set_attn_implementation(NAME)
    assert model.config.text_config._attn_implementation == "sdpa"

    def grids(model, runs, inputs):
        return [tvai_mca.Grid(2, run.length // 2) for run in runs]

    tvai_mca.register_family("llava", tvai_mca.Family(grids))
    model.set_attn_implementation(NAME)
    method, batch = (
        type(TVAI)(**vars(TVAI) | {"grids": [(2, 8, False)]}),
        make_batch("llava", "3I4"),
    )
    apply(model, method)
    assert_matches_two_pass(generate(model, batch), oracle("llava"), batch, method)


def test_a_language_model_of_another_build_is_refused():
    with pytest.raises(ValueError, match="llava with a gpt2 language model"):
        make_model("llava", NAME, model_type="gpt2")


def test_a_name_written_straight_into_the_config_is_refused():
    model = make_model("llava", "sdpa")
    model.config._attn_implementation = NAME
    with pytest.raises(RuntimeError, match="set_attn_implementation"):
        model(**make_batch("llava", "3I4"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_attentions": True}, "attention weights"),
        ({"prompt_lookup_num_tokens": 2}, "assisted decoding"),
        ({"assistant_model": "llama"}, "assisted decoding"),
        ({"cache_implementation": "quantized"}, "quantized cache"),
    ],
)
def test_generate_refuses(options, message):
    options = {k: make_model(v) if k == "assistant_model" else v for k, v in options.items()}
    with pytest.raises(ValueError, match=message):
        generate(ours("llava"), make_batch("llava", "3I4"), **options)


def test_forward_refuses():
    model, batch = ours("llava", attention_dropout=0.1), make_batch("llava", "6")
    with pytest.raises(ValueError, match=r"attention_mask of shape \(batch, length\)"):
        model(batch["input_ids"], attention_mask=torch.zeros(1, 1, 6, 6, device=DEVICE))
    with pytest.raises(ValueError, match="packed samples"):
        model(batch["input_ids"], position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]], device=DEVICE))
    caches = transformers.DynamicCache(), transformers.DynamicCache()
    with pytest.raises(ValueError, match="not EncoderDecoderCache"):
        model(**batch, **{CACHE: transformers.EncoderDecoderCache(*caches)})
    with pytest.raises(ValueError, match="can contrast"):
        transformers.GenerationMixin.generate(model, **batch, max_new_tokens=1)
    with pytest.raises(ValueError, match="attention_dropout"):
        model.train()(**batch)


def test_part_of_an_image_is_refused_where_tokens_look_ahead():
    batch = make_batch("gemma3", "3I4")
    ids, types = batch["input_ids"], batch["token_type_ids"]
    with pytest.raises(ValueError, match="MCA needs whole grids"):
        ours("llava", with_mca(TVAI))(ids[:, :7])
    model = ours("gemma3", OFF)
    cache = cache_of(model(ids[:, :7], token_type_ids=types[:, :7], use_cache=True))
    with pytest.raises(ValueError, match="inside a bidirectional block"):
        model(ids[:, 7:], token_type_ids=types[:, 7:], **{CACHE: cache})


def test_tuples_and_the_base_model():
    model, batch = ours("llava"), make_batch("llava", "3I4")
    logits, cache, *_ = model(**batch, return_dict=False)
    assert cache.get_seq_length() == 23
    hidden = model.model(batch["input_ids"], batch["pixel_values"]).last_hidden_state
    assert torch.equal(model.lm_head(hidden), logits)

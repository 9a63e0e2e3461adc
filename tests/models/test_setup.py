"""Turning our attention on and off, and what is refused."""

import copy
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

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
from tvai_mca.hf.compat import CACHE
from tvai_mca.hf.models import families

Auto = transformers.AutoModelForImageTextToText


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


@pytest.mark.slow
@pytest.mark.parametrize("first", ["transformers.modeling_utils", "tvai_mca"])
def test_either_import_order(first):
    program = (
        f"import {first}, sys, tvai_mca\n"
        f"assert ('transformers' in sys.modules) == {first != 'tvai_mca'}\n"
        "from transformers import AttentionInterface\n"
        "assert 'tvai_triton' in AttentionInterface()"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.slow
def test_importing_us_leaves_other_imports_alone(tmp_path):
    (tmp_path / "peft").mkdir()
    (tmp_path / "peft/__init__.py").write_text("text = 'not the real one'")
    program = (
        "import importlib.machinery, importlib.util, pkgutil, sys, tvai_mca\n"
        f"sys.path.insert(0, {str(tmp_path)!r})\n"
        "class Old:\n    def find_module(self, name, path=None): pass\n"
        "sys.meta_path.insert(2, Old())\n"
        "assert type(importlib.util.find_spec('peft').loader) is "
        "importlib.machinery.SourceFileLoader\n"
        "assert b'not the real one' in pkgutil.get_data('peft', '__init__.py')\n"
        "import peft\n"
        "assert importlib.reload(peft).text and vars(peft.__loader__).keys() == {'name', 'path'}"
    )
    assert subprocess.run([sys.executable, "-W", "ignore", "-c", program]).returncode == 0


def test_the_method_is_free_of_transformers():
    sources = [*Path(tvai_mca.method.__file__).parent.glob("*.py")]
    imports = re.findall(
        r"^\s*(?:from|import) (\S+)", "".join(p.read_text() for p in sources), re.M
    )
    assert "torch" in imports
    assert not [name for name in imports if name.startswith(("transformers", "tvai_mca.hf"))]


@pytest.mark.slow
def test_a_pickled_model_works_in_a_new_process(tmp_path):
    model, batch = ours("smolvlm"), make_batch("smolvlm", "3I4")
    torch.save((model, batch, generate(ours("smolvlm"), batch).logits), tmp_path / "model.pt")
    program = (
        "import torch; model, batch, logits = torch.load('model.pt', weights_only=False)\n"
        "kept = dict(max_new_tokens=5, return_dict_in_generate=True, output_logits=True)\n"
        "torch.testing.assert_close(model.generate(**batch, **kept).logits, logits)"
    )
    root = {"PYTHONPATH": str(Path(tvai_mca.__file__).parents[1])}
    assert (
        subprocess.run(
            [sys.executable, "-c", program], cwd=tmp_path, env=root | os.environ
        ).returncode
        == 0
    )


def test_other_models_get_no_hooks():
    model = make_model("llava", "sdpa")
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert "generate" not in vars(model)
    model = peft.get_peft_model(model, lora := peft.LoraConfig(target_modules=["o_proj"]))
    assert not [name for x in (lora, *model.modules()) for name in vars(x) if "tvai" in name]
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


@pytest.mark.parametrize("family", ["llava_next_video", "llama4"])
def test_a_model_that_accelerate_has_hooked_can_be_switched(family):
    model, batch = make_model(family), make_batch(family, "3I4")
    accelerate.hooks.attach_align_device_hook(model, execution_device=DEVICE)
    model.set_attn_implementation(NAME)
    apply(model, TVAI)
    assert_matches_two_pass(generate(model, batch), oracle(family), batch, TVAI)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_map_over_two_gpus():
    places = {"": 0, "model.language_model.layers.1": 1}
    model, batch = accelerate.dispatch_model(ours("llava"), places), make_batch("llava", "3I4")
    assert_matches_two_pass(generate(model, batch), oracle("llava"), batch, TVAI)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gemma3_text"])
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
    packed = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]], device=DEVICE)}
    with pytest.raises(ValueError, match="packed samples only without a cache"):
        model(batch["input_ids"], **packed, **{CACHE: transformers.DynamicCache()})
    with pytest.raises(ValueError, match="neither count the tokens"):
        model(
            **batch,
            position_ids=packed["position_ids"].cumsum(dim=1) * 2 + torch.arange(6, device=DEVICE),
            tvai={"positions": "manhattan"},
        )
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


def test_subclasses_that_pass_their_arguments_on():
    class Base(transformers.LlavaModel):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    class Whole(transformers.LlavaForConditionalGeneration):
        def generate(self, *args, **kwargs):
            return super().generate(*args, **kwargs)

    model, expected = make_model("llava"), ours("llava")
    model.__class__, model.model.__class__ = Whole, Base
    model.set_attn_implementation(NAME)
    apply(model, TVAI)
    ids, _, pixels = make_batch("llava", "3I4").values()
    assert torch.equal(model.model(ids, pixels)[0], expected.model(ids, pixels)[0])
    tokens = (own.generate(ids, pixel_values=pixels, max_new_tokens=9) for own in (model, expected))
    assert torch.equal(*tokens)


def test_tuples_and_the_base_model():
    model, batch = ours("llava"), make_batch("llava", "3I4")
    logits, cache, *_ = model(**batch, return_dict=False)
    assert cache.get_seq_length() == 23
    hidden = model.model(batch["input_ids"], batch["pixel_values"]).last_hidden_state
    assert torch.equal(model.lm_head(hidden), logits)


@pytest.mark.parametrize("family", ["llava", "instructblip", "llama"])
@pytest.mark.parametrize("keyword", [{"boost_form": 3}, {"alpha": 0.5}], ids=str)
def test_a_keyword_that_nothing_reads_is_refused(family, keyword):
    model = ours(family)
    batch = make_batch("llava", "5") if family == "llama" else make_batch(family, "I4")
    for call in (model, model.generate):
        with pytest.raises(ValueError, match=next(iter(keyword))):
            call(**batch, **keyword)


def test_keywords_from_processors_and_trainers_pass():
    model, batch = ours("llava"), make_batch("llava", "3I4")
    ids = batch["input_ids"]
    extra = {"token_type_ids": 0 * ids, "shift_labels": ids, "num_items_in_batch": 9, "unset": None}
    assert torch.equal(model(**batch, **extra).logits, model(**batch).logits)


def test_continuous_batching_is_refused_before_it_switches_to_flash(monkeypatch):
    api = transformers.generation.continuous_batching.continuous_api
    monkeypatch.setattr(api, "is_flash_attn_2_available", lambda **_: True)
    model = ours("llama").half()
    with pytest.raises(ValueError, match="continuous batching would replace"):
        model.init_continuous_batching()
    assert model.config._attn_implementation == NAME


@pytest.mark.parametrize(
    "second",
    [
        lambda config: Auto.from_config(config, attn_implementation="sdpa"),
        lambda config: apply(Auto.from_config(config), OFF),
        lambda config: apply(transformers.LlavaForConditionalGeneration(config), with_mca(OFF)),
        lambda config: transformers.LlavaModel(config).set_attn_implementation("eager"),
        lambda config: transformers.AutoModel.from_config(
            config.text_config, attn_implementation="sdpa"
        ),
    ],
    ids=["attention", "settings", "constructor", "switch", "part"],
)
@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy], ids=["built", "copied"])
def test_a_model_built_from_anothers_config_leaves_it_alone(second, clone):
    first, batch = clone(ours("llava")), make_batch("llava", "3I4")
    second(first.config)
    assert_matches_two_pass(generate(first, batch), oracle("llava"), batch, TVAI)


def test_a_stock_model_stays_stock_when_its_config_is_shared():
    stock, batch = make_model("llava"), make_batch("llava", "3I4")
    expected, config = generate(stock, batch), stock.config
    Auto.from_config(config).set_attn_implementation(NAME)
    assert_same(generate(stock, batch), expected)
    Auto.from_config(stock.config, attn_implementation=NAME)
    assert_same(generate(stock, batch), expected)


def test_a_config_that_another_config_has_reset_is_refused():
    model = ours("llava")
    transformers.LlavaConfig(text_config=model.config.text_config)
    with pytest.raises(ValueError, match="attention was reset"):
        model(**make_batch("llava", "3I4"))


@pytest.mark.parametrize("family", ["llava", "instructblip"])
def test_data_parallel_replicas_run_their_own_weights(family):
    def replicate(module):
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: replicate(part) for name, part in module._modules.items()}
        replica._parameters = copy.deepcopy(module._parameters)
        return replica

    model, batch = ours(family), make_batch(family, "I4")
    replica = replicate(model)
    model.get_output_embeddings().weight.data.zero_()
    assert torch.equal(replica(**batch).logits, ours(family)(**batch).logits)
    assert_matches_two_pass(generate(replica, batch), oracle(family), batch, TVAI)


def test_activated_lora_is_right_without_contrast_and_refused_with_it():
    def adapted(model):
        torch.manual_seed(0)
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM",
            target_modules=["o_proj"],
            init_lora_weights=False,
            alora_invocation_tokens=batch["input_ids"][0, -3:-1].tolist(),
        )
        return peft.get_peft_model(model, lora).eval()

    batch = make_batch("llava", "3I4")
    model = adapted(ours("llava"))
    with pytest.raises(ValueError, match="activated LoRA"):
        generate(model, batch)
    with model.disable_adapter():
        assert_matches_two_pass(generate(model, batch), oracle("llava"), batch, TVAI)
    tvai_mca.configure(model, alpha=1e-9, beta=1e-9, gamma=1)
    assert_same(generate(model, batch), generate(adapted(make_model("llava")), batch))

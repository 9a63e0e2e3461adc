"""What a checkpoint or an adapter remembers."""

import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import tvai_mca
from tests.models.test_settings import FORMAT_1
from tests.support.devices import DEVICE
from tests.support.models import (
    NAME,
    OFF,
    TVAI,
    WITH_MCA,
    apply,
    assert_same,
    generate,
    ours,
    with_mca,
)
from tvai_mca.benchmarks.tiny_models import make_batch, make_model

Auto = transformers.AutoModelForImageTextToText

NOTICE = " (trained with MCA: import tvai_mca before loading)"


def edit(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def test_settings_travel_with_the_checkpoint(tmp_path, caplog):
    model = ours("llava")
    tvai_mca.configure(model, cutoff=0.3)
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["tvai_mca"]
    assert saved.keys() == {*FORMAT_1, "cutoff"}
    loaded = Auto.from_pretrained(tmp_path, attn_implementation=NAME)
    assert tvai_mca.configure(loaded) == tvai_mca.configure(model)
    assert NAME not in caplog.text
    assert Auto.from_pretrained(tmp_path).config._attn_implementation == "sdpa"
    assert caplog.text.count(f'attn_implementation="{NAME}"') == 1


@pytest.mark.parametrize("family", ["llava", "smolvlm", "llama"])
def test_mca_checkpoint_reloads_with_mca_however_often_it_is_saved(tmp_path, family):
    model, batch = (
        ours(family, with_mca(TVAI)),
        make_batch("smolvlm" if family == "smolvlm" else "llava", "3I4"),
    )
    if family == "llama":
        batch = {"input_ids": batch["input_ids"], "image_mask": batch["input_ids"] == 60}
    loaded = model
    for folder in ("first", "second"):
        loaded.save_pretrained(tmp_path / folder)
        loaded = type(model).from_pretrained(tmp_path / folder).to(DEVICE)
        assert loaded.config._attn_implementation == NAME
        assert torch.equal(loaded(**batch).logits, model(**batch).logits)


def test_mca_is_never_dropped_unnoticed(tmp_path):
    model = ours("llava", with_mca(TVAI))
    model.save_pretrained(tmp_path / "mca")
    with pytest.raises(ValueError, match="saved with MCA"):
        Auto.from_pretrained(tmp_path / "mca", attn_implementation="sdpa")
    tvai_mca.configure(model, positions="raster")
    model.save_pretrained(tmp_path / "raster")
    assert Auto.from_pretrained(tmp_path / "raster").config._attn_implementation == "sdpa"
    tvai_mca.configure(model, positions="manhattan")
    with pytest.raises(ValueError, match="would ignore them"):
        model.set_attn_implementation("sdpa")
    assert tvai_mca.configure(model).positions == "manhattan"
    model.config._attn_implementation = "eager"
    with pytest.raises(ValueError, match="would ignore them"):
        model(**make_batch("llava", "3I4"))


YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}


@pytest.mark.parametrize(
    ("family", "text"),
    [("llava", {"rope_parameters": YARN}), ("gemma3", {})],
    ids=["yarn", "gemma"],
)
def test_a_loader_that_names_no_attention_gets_mca(tmp_path, family, text):
    model, batch = ours(family, with_mca(TVAI), **text), make_batch(family, "3I4")
    model.save_pretrained(tmp_path)
    bare = transformers.AutoConfig.from_pretrained(tmp_path, attn_implementation=None)
    rebuilt = type(bare)(**json.loads((tmp_path / "config.json").read_text()))
    assert bare.text_config.rope_parameters == model.config.text_config.rope_parameters
    for options in (
        {"attn_implementation": None},
        {"attn_implementation": {"vision_config": "sdpa"}},
        {"config": bare},
        {"config": rebuilt},
        {"config": model.config, "attn_implementation": None},
    ):
        loaded = Auto.from_pretrained(tmp_path, **options).to(DEVICE)
        assert torch.equal(loaded(**batch).logits, model(**batch).logits)


def test_a_checkpoint_and_an_adapter_of_the_first_release_load_as_they_did(tmp_path):
    batch, marks = make_batch("llava", "3I4"), {"attn_implementation": NAME + NOTICE}
    make_model("llava").save_pretrained(tmp_path / "whole")
    edit(tmp_path / "whole/config.json", lambda saved: saved.update(marks, tvai_mca=FORMAT_1))
    model = make_model("llava", NAME)
    tvai_mca.configure(model, **{k: v for k, v in FORMAT_1.items() if k != "format"})
    for options in ({}, {"attn_implementation": None}):
        loaded = Auto.from_pretrained(tmp_path / "whole", **options).to(DEVICE)
        assert_same(generate(loaded, batch), generate(model, batch))

    model = lora_with_mca(tmp_path / "adapter")
    marks = {"peft_type": "LORA" + NOTICE, "tvai_mca": {"format": 1, "positions": "manhattan"}}
    edit(tmp_path / "adapter/adapter_config.json", lambda saved: saved.update(marks))
    loaded = peft.PeftModel.from_pretrained(make_model("llava"), tmp_path / "adapter")
    assert_same(generate(loaded, batch), generate(model, batch))


def lora_with_mca(folder):
    lora = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
    model = peft.get_peft_model(make_model("llava", NAME), lora).eval()
    tvai_mca.configure(model, positions="manhattan")
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("loader", ["peft", "transformers"])
def test_adapter_brings_its_mca_to_a_stock_model(tmp_path, loader):
    model, batch = lora_with_mca(tmp_path), make_batch("llava", "3I4")
    loaded = make_model("llava", "sdpa")
    if loader == "peft":
        loaded = peft.PeftModel.from_pretrained(loaded, tmp_path)
    else:
        loaded.load_adapter(str(tmp_path))
    assert torch.equal(loaded(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize("order", [("mca", "plain"), ("plain", "mca")])
def test_adapters_with_different_positions_do_not_mix(tmp_path, order):
    lora_with_mca(tmp_path / "mca")
    plain = peft.get_peft_model(make_model("llava"), peft.LoraConfig(target_modules=["o_proj"]))
    plain.save_pretrained(tmp_path / "plain")
    model = peft.PeftModel.from_pretrained(make_model("llava"), tmp_path / order[0])
    with pytest.raises(ValueError, match="positions"):
        model.load_adapter(tmp_path / order[1], "second")


@pytest.mark.parametrize("order", [("mca", "plain"), ("plain", "mca")])
def test_models_that_share_an_adapters_config_save_their_own_marks(tmp_path, order):
    lora = peft.LoraConfig(target_modules=["o_proj"])
    bases = {"mca": ours("llava", with_mca(TVAI)), "plain": make_model("llava")}
    models = {name: peft.get_peft_model(bases[name], lora) for name in order}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        text = (tmp_path / name / "adapter_config.json").read_text()
        assert (NOTICE in text) == ("tvai_mca" in json.loads(text)) == (name == "mca")


@pytest.mark.parametrize("method", [with_mca(OFF), TVAI], ids=["mca", "raster"])
def test_an_adapter_brings_the_settings_that_it_was_saved_with(tmp_path, method):
    model = peft.get_peft_model(make_model("llava"), peft.LoraConfig(target_modules=["o_proj"]))
    model.set_attn_implementation(NAME)
    apply(model, method)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(make_model("llava"), tmp_path)
    assert (loaded.config._attn_implementation == NAME) == bool(method.grids)
    loaded.set_attn_implementation(NAME)
    assert tvai_mca.configure(loaded) == tvai_mca.configure(model)


def test_mca_weights_do_not_go_into_a_plain_adapter(tmp_path):
    lora_with_mca(tmp_path)
    model = peft.get_peft_model(make_model("llava"), peft.LoraConfig(target_modules=["o_proj"]))
    for load in (peft.PeftModel.load_adapter, peft.utils.hotswap.hotswap_adapter):
        with pytest.raises(ValueError, match="saved with manhattan positions"):
            load(model, str(tmp_path), "default")


def test_prompt_tuning_keeps_mca_and_is_refused_by_generate(tmp_path):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(ours("llama", with_mca(TVAI)), prompt).save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(make_model("llama"), tmp_path)
    assert tvai_mca.configure(model).positions == "manhattan"
    with pytest.raises(ValueError, match="prompt and prefix tuning"):
        model.generate(**make_batch("llava", "5"), max_new_tokens=1)


@pytest.mark.slow
def test_without_the_package_loading_says_to_import_it(tmp_path):
    for family in WITH_MCA:
        ours(family, with_mca(TVAI, family)).save_pretrained(tmp_path / family)
    lora_with_mca(tmp_path / "adapter")
    program = f"""
import peft, pytest, transformers
for family in {WITH_MCA}:
    for options in ({{}}, {{"attn_implementation": None}}, {{"attn_implementation": "eager"}}):
        with pytest.raises((ValueError, KeyError), match="import tvai_mca"):
            transformers.AutoModelForImageTextToText.from_pretrained(family, **options)
with pytest.raises(KeyError, match="import tvai_mca"):
    peft.PeftConfig.from_pretrained("adapter")
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0

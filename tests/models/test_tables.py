"""Gains and biases for each head: as settings, in stored files, and learned by gradient."""

import copy
import dataclasses
import json
import pickle

import peft
import pytest
import torch
import transformers

import tvai_mca
from tests.support.devices import DEVICE, each_backend
from tests.support.models import (
    BOOST,
    NAME,
    OFF,
    assert_matches_two_pass,
    assert_same,
    cache_of,
    compiled,
    continued,
    generate,
    oracle,
    ours,
    with_tables,
)
from tvai_mca.benchmarks import two_pass
from tvai_mca.benchmarks.tiny_models import IMAGE, make_batch, make_model
from tvai_mca.hf.compat import CACHE

Auto = transformers.AutoModelForImageTextToText
TABLES = with_tables(OFF)


@pytest.mark.parametrize("left_out", ["gains", "biases"])
def test_either_table_works_alone(left_out):
    method, batch = (
        dataclasses.replace(with_tables(BOOST), **{left_out: None}),
        make_batch("llava", "3I4"),
    )
    assert_matches_two_pass(generate(ours("llava", method), batch), oracle("llava"), batch, method)


@pytest.mark.slow
def test_compiled_steps_take_tables():
    batch = make_batch("llava", "3I4")
    output = generate(ours("llava", TABLES), batch, **compiled("aot_eager"))
    assert_matches_two_pass(output, oracle("llava"), batch, TABLES)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (torch.zeros(4, 2, 3), "4 layers of 2 heads, and this model has 3 layers of 2"),
        (torch.zeros(3, 5, 3), "5 heads"),
        (torch.zeros(3, 2, 2), "shape"),
        (torch.full((3, 2, 3), torch.nan), "NaN"),
        (torch.full((3, 2, 3), 1e300, dtype=torch.float64), "finite"),
        ([[[1, 2, 3], [1]]], "shape"),
        ("table.json", "shape"),
    ],
    ids=["depth", "heads", "columns", "nan", "huge", "ragged", "text"],
)
@pytest.mark.parametrize("name", ["gains", "biases"])
def test_a_table_that_does_not_fit_is_named(name, table, message):
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        tvai_mca.configure(make_model("llava", NAME), **{name: table})


def test_a_table_is_copied_kept_and_removed_by_a_preset():
    model, table = make_model("llava", NAME), TABLES.gains.clone()
    tvai_mca.configure(model, gains=table)
    table.zero_()
    assert torch.equal(tvai_mca.configure(model, alpha=0.1).gains, TABLES.gains)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert tvai_mca.configure(clone) == tvai_mca.configure(model)
    assert tvai_mca.configure(model, preset="off").gains is None


def test_tables_travel_beside_the_config_without_flooding_it(tmp_path):
    model, plain = ours("llava", TABLES), ours("llava", OFF)
    assert len(str(model.config)) < len(str(plain.config)) + 100
    model.save_pretrained(tmp_path / "first")
    assert (tmp_path / "first/config.json").stat().st_size < len(str(plain.config)) + 300
    Auto.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")  # under sdpa
    config = transformers.AutoConfig.from_pretrained(tmp_path / "second/config.json")
    for loaded in (
        Auto.from_pretrained(tmp_path / "second", attn_implementation=NAME),
        Auto.from_pretrained(tmp_path, subfolder="second", attn_implementation=NAME),
        Auto.from_config(type(config).from_dict(config.to_dict()), attn_implementation=NAME),
    ):
        assert tvai_mca.configure(loaded) == tvai_mca.configure(model)
        assert torch.equal(tvai_mca.configure(loaded).biases, TABLES.biases)

    (tmp_path / "first/tvai_mca_tables.json").unlink()
    Auto.from_pretrained(tmp_path / "first")
    with pytest.raises(ValueError, match=r"tvai_mca_tables\.json, which is not with its config"):
        Auto.from_pretrained(tmp_path / "first", attn_implementation=NAME)


def test_tables_travel_in_an_adapter_and_in_a_settings_file(tmp_path):
    model, batch = ours("llava", TABLES), make_batch("llava", "3I4")
    (tmp_path / "s.json").write_text(json.dumps(tvai_mca.configure(model).to_json()))
    expected = generate(model, batch)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"])).save_pretrained(tmp_path)
    assert len((tmp_path / "adapter_config.json").read_text().splitlines()) < 99
    adapted = peft.PeftModel.from_pretrained(make_model("llava", NAME), tmp_path)
    assert_same(generate(adapted, batch), expected)
    assert_same(generate(ours("llava"), batch, tvai={"preset": tmp_path / "s.json"}), expected)


def two_pass_loss(family, batch, answer, method):
    """The oracle's own steps, with gradients."""
    two = two_pass.TwoPass(two_pass.install(make_model(family)), batch, method)
    steps = [
        two_pass.TwoPass.__call__.__wrapped__(two, answer[:, :n]) for n in range(answer.shape[1])
    ]
    return torch.stack(steps, dim=1).gather(2, answer[..., None]).sum()


@each_backend
@pytest.mark.parametrize("family", ["llava", "gemma4"])
def test_gradients_of_the_tables_equal_the_two_pass_methods(backend, family):
    method, batch = with_tables(BOOST, family), make_batch(family, "3I4", "2I1")
    tables = [table.to(DEVICE).requires_grad_() for table in (method.gains, method.biases)]
    method = dataclasses.replace(method, gains=tables[0], biases=tables[1])
    model = ours(family, method, backend).requires_grad_(False)
    answer, last = torch.randint(2, IMAGE, (2, 4), device=DEVICE), batch["input_ids"].shape[1] - 1
    whole = continued(batch, torch.cat([batch["input_ids"], answer[:, :-1]], dim=1))
    logits = model(**whole, boost_from=last).logits[:, last:]
    loss = logits.log_softmax(dim=2).gather(2, answer[..., None]).sum()
    expected = torch.autograd.grad(two_pass_loss(family, batch, answer, method), tables)
    torch.testing.assert_close(torch.autograd.grad(loss, tables), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "lfm2_vl"])
def test_gradients_from_a_cached_prompt_equal_those_from_the_whole(family):
    model, batch = ours(family, OFF).requires_grad_(False), make_batch(family, "3I4")
    last, gains = batch["input_ids"].shape[1] - 1, with_tables(OFF, family).gains.requires_grad_()
    whole = continued(batch, batch["input_ids"], [5, 6, 7])
    with torch.no_grad():
        cache = cache_of(model(**continued(batch, whole["input_ids"][:, :last]), use_cache=True))
    gradients = [
        torch.autograd.grad(
            model(**inputs, boost_from=last, tvai={"gains": gains}).logits[:, -4:].sum(), gains
        )
        for inputs in (
            {"input_ids": whole["input_ids"][:, last:], CACHE: cache},
            whole | {"use_cache": False},
        )
    ]
    assert gradients[0][0].abs().max() > 0.01
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)

"""`tvai-mca check --model`."""

import json

import pytest
import torch

from tests.support import smolvlm
from tests.support.models import OFF, ours, with_mca, with_tables
from tvai_mca import ops
from tvai_mca.benchmarks.tiny_models import padded_batch
from tvai_mca.cli import main
from tvai_mca.hf.models import families
from tvai_mca.testing.models import ModelCheck


def missed(model, batch):
    cases = ModelCheck(model, batch, None).cases()
    return {name for name, case in cases.items() if not all(own.passed for own in case())}


@pytest.mark.parametrize("family", ["llava_next", "gemma4", "qwen3_5"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_supported_model_passes(family, dtype):
    method = with_mca(with_tables(OFF), family) if family == "llava_next" else OFF
    batch = {
        name: x.to(dtype) if x.is_floating_point() else x
        for name, x in padded_batch(family).items()
    }
    assert not missed(ours(family, method).to(dtype), batch)


def test_a_fault_in_the_boost_fails_all_but_the_stock_case(monkeypatch):
    attend = ops.attend
    monkeypatch.setattr(
        ops, "attend", lambda call, backend: attend(call._replace(gains=None), backend)
    )
    wrong = {"on equals two passes", "MCA equals two passes", "its own q, k and v"}
    assert missed(ours("llava"), padded_batch("llava")) == wrong


def test_a_family_that_is_registered_wrongly_fails(monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "gemma3", families.Family())  # without its blocks
    assert "off equals stock" in missed(ours("gemma3"), padded_batch("gemma3"))


def test_the_command_tries_a_type_that_is_not_registered(monkeypatch, capsys, tmp_path):
    pytest.importorskip("skimage")
    smolvlm.save_tiny(tmp_path)
    monkeypatch.delitem(families.FAMILIES, "idefics3")
    assert main(["check", "--model", str(tmp_path), "--dtype", "float32", "--json"]) == 0
    out, table = capsys.readouterr()
    assert {row["result"] for row in json.loads(out)["cases"]} >= {"logits", "decode", "dq"}
    assert 'register_family("idefics3", tvai_mca.Family())' in table

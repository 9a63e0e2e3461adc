"""The commands that run a model, on a tiny one."""

import errno
import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

import tvai_mca
from tests.support.commands import scores_in
from tests.support.devices import DEVICE
from tvai_mca.cli.model import picture
from tvai_mca.eval.assistant import Assistant
from tvai_mca.eval.captions import PROMPT
from tvai_mca.eval.pictures import load_picture
from tvai_mca.eval.results import Results

pytestmark = pytest.mark.xdist_group("commands")
STRONG = "--alpha", 2, "--beta", 1, "--text-layers", "0:3"


def rows_in(folder):
    rows = {"stock": [], "tvai": []}
    for path in folder.glob("*.jsonl"):
        own = map(json.loads, path.read_bytes().splitlines())
        rows[path.name.split(".")[0]] += [(row["image_id"], row["caption"]) for row in own]
    return {arm: sorted(lines) for arm, lines in rows.items()}


def test_describe_and_eval_give_the_stock_and_the_tvai_caption(cli, model, chair, coco, tmp_path):
    out = cli("describe", coco / "val/12.jpg", *model, *STRONG, "--gamma", 1.5)
    assert "alpha 2 in layers 0:3, beta 1 in layers 1:3, gamma 1.5, raster" in out
    assert out.count("tokens/s") == 2
    stock, ours = captions_in(out)
    assert stock != ours
    cli(*chair, *STRONG, "--gamma", 1.5, "--output", tmp_path)
    results = Results(tmp_path, "image_id")
    assert [results.read(arm)[12]["caption"].split() for arm in ("stock", "tvai")] == [stock, ours]


def captions_in(out):
    return [part.split("\n", 1)[1].split() for part in out.split("\n\n")[1:]]


@pytest.mark.parametrize("saved", ["whole", "adapter", "adapter and tokenizer"])
def test_describe_keeps_the_saved_positions_for_stock(
    cli, model, tiny_model, coco, tmp_path, saved
):
    assistant = Assistant(str(tiny_model), "float32", torch.device(DEVICE), False)
    inputs = assistant.encode([load_picture(coco / "val/12.jpg")], [PROMPT])

    def caption(positions):
        tvai_mca.configure(assistant.model, preset="off", positions=positions)
        return assistant.decode(assistant.generate(inputs, 5).sequences)[0].split()

    trained = assistant.model
    if saved == "whole":
        assistant.processor.save_pretrained(tmp_path)
    else:
        peft = pytest.importorskip("peft")
        torch.manual_seed(0)
        lora = peft.LoraConfig(target_modules=r".*text_model.*\.v_proj", init_lora_weights=False)
        trained = peft.get_peft_model(trained, lora).eval()
    if saved == "adapter and tokenizer":
        assistant.processor.tokenizer.save_pretrained(tmp_path)
    raster, expected = caption("raster"), caption("reverse_raster")
    assert raster != expected
    trained.save_pretrained(tmp_path)
    out = cli("describe", coco / "val/12.jpg", *model, "--model", tmp_path, *STRONG)
    assert "stock (reverse_raster positions)" in out
    assert captions_in(out)[0] == expected


def test_the_sample_photo_is_the_default():
    pytest.importorskip("skimage")
    assert picture(None).size == (512, 512)


def test_a_killed_run_resumes_with_no_row_lost_or_doubled(cli, chair, tmp_path, monkeypatch):
    expected = cli(*chair, "--output", tmp_path / "whole")
    assert all(word in expected for word in ("CHAIRs", "recall", "length", "repetition", "95%"))
    append, calls, folder = Results.append, [], tmp_path / "cut"

    def fill_the_disk(self, arm, process, rows):
        calls.append(arm)
        if len(calls) < 4:
            return append(self, arm, process, rows)
        with (folder / f"{arm}.0.jsonl").open("a") as file:
            file.write('{"image_id": 1')
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Results, "append", fill_the_disk)
        assert "No space left" in cli(*chair, "--output", folder, fails=True)
    assert "other settings" in cli(*chair, "--alpha", 0.7, "--output", folder, fails=True)
    assert scores_in(cli(*chair, "--output", folder)) == scores_in(expected)
    assert rows_in(folder) == rows_in(tmp_path / "whole")
    stored = json.loads((folder / "run.json").read_text())
    assert (stored["format"], sorted(stored["run"]["images"])) == (1, [11, 12, 13, 14, 1290])
    assert stored["versions"]["transformers"] == transformers.__version__


def test_a_checkpoint_keeps_its_mca_and_cannot_pass_for_another(cli, chair, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    assistant = Assistant(str(tiny_model), "float32", torch.device("cpu"), False)
    tvai_mca.configure(assistant.model, positions="manhattan")
    assistant.model.save_pretrained(folder)
    arguments = *chair, "--model", folder, "--output", tmp_path / "run"
    cli(*arguments)
    stored = json.loads((tmp_path / "run/run.json").read_text())["run"]["settings"]
    assert [arm["positions"] for arm in stored.values()] == ["manhattan"] * 2
    assistant.model.model.text_model.layers[0].self_attn.q_proj.weight.data *= 1.01
    assistant.model.save_pretrained(folder)
    assert "other weights" in cli(*arguments, fails=True)


@pytest.mark.skipif(importlib.util.find_spec("lmms_eval") is None, reason="needs lmms-eval")
def test_lmms_eval_plug_in(tiny_model, coco, tmp_path):
    (tmp_path / "data.jsonl").write_text(
        json.dumps({"path": str(coco / "val/11.jpg"), "answer": "no"})
    )
    (tmp_path / "local.py").write_text(
        "from PIL import Image\n"
        "def messages(doc, *args, **kwargs):\n"
        "    picture = {'type': 'image', 'url': Image.open(doc['path'])}\n"
        "    return [{'role': 'user', 'content': [picture, {'type': 'text', 'text': 'A cat?'}]}]\n"
    )
    (tmp_path / "local.yaml").write_text(
        "task: local\ndataset_path: json\ndataset_kwargs: {data_files: {test: data.jsonl}}\n"
        "test_split: test\noutput_type: generate_until\ndoc_to_messages: !function local.messages\n"
        "doc_to_visual: path\ndoc_to_text: answer\ndoc_to_target: answer\n"
        "generation_kwargs: {max_new_tokens: 6}\n"
        "metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]\n"
    )

    def answer(name, settings):
        command = "-m lmms_eval --model tvai_mca --tasks local --include_path . --log_samples"
        command += f" --output_path {name}"
        done = subprocess.run(
            [
                sys.executable,
                *command.split(),
                "--model_args",
                f"pretrained={tiny_model},{settings}",
            ],
            cwd=tmp_path,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        samples = list((tmp_path / name).rglob("*samples*.jsonl"))
        assert samples, done.stdout[-2000:] + done.stderr[-2000:]
        return json.loads(samples[0].read_bytes())["filtered_resps"]

    assert answer("off", "preset=off") != answer("on", "alpha=2,beta=1,text_layers=0:3")

"""Bad options and damaged files get one line that names them."""

import shutil
import sys
import types

import pytest

from tvai_mca.cli import main
from tvai_mca.cli.parser import make_parser
from tvai_mca.eval import assistant


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--alpha", "nan"),
        ("--gamma", "1e39"),
        ("--cutoff", "2"),
        ("--text-layers", "2:1"),
        ("--image-layers", "five"),
        ("--instruction-start", "-1"),
        ("--max-new-tokens", "0"),
        ("--preset", "no-such-preset"),
        ("--output", "figure.doc"),
        ("--device", "gpu"),
        ("--device", "cuda:99"),
    ],
)
def test_a_bad_option_is_named_before_a_model_loads(cli, coco, tmp_path, option, value):
    arguments = "lens", coco / "val/11.jpg", "--model", tmp_path / "nowhere", "--words", "a"
    assert option in cli(*arguments, option, value, fails=True)


@pytest.mark.parametrize(("text", "layers"), [("5:8", (5, 6, 7)), ("5,7,9", (5, 7, 9))])
def test_layers(text, layers):
    assert make_parser().parse_args(["describe", "--text-layers", text]).text_layers == layers


def test_the_lens_does_not_draw_over_its_picture(cli, coco):
    path = coco / "val/11.jpg"
    assert "is the picture itself" in cli("lens", path, "--output", path, fails=True)


def test_an_unknown_model(cli, coco, tmp_path):
    arguments = "describe", coco / "val/11.jpg", "--model", tmp_path / "nowhere"
    assert "nowhere" in cli(*arguments, fails=True)


@pytest.mark.parametrize("file", ["model.safetensors", "processor_config.json"])
def test_a_damaged_model(cli, tiny_model, coco, tmp_path, file):
    folder = shutil.copytree(tiny_model, tmp_path / "damaged")
    (folder / file).write_text("{")
    assert "damaged" in cli("describe", coco / "val/11.jpg", "--model", folder, fails=True)


def test_an_adapter_without_peft(cli, coco, tmp_path, monkeypatch):
    (tmp_path / "adapter_config.json").write_text("{}")
    monkeypatch.setattr(assistant, "is_peft_available", lambda: False)
    assert "needs peft" in cli("describe", coco / "val/11.jpg", "--model", tmp_path, fails=True)


def test_a_preset_nested_too_deep(cli, model, coco, tmp_path):
    (preset := tmp_path / "deep.json").write_text("[" * 2000 + "]" * 2000)
    arguments = "describe", coco / "val/11.jpg", *model, "--preset", preset
    assert "deep.json" in cli(*arguments, fails=True)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("captions_val.json", None, "is missing"),
        ("captions_val.json", '{"annotations": [{"image_id": 11}]}', 'has no "caption"'),
        ("instances_val.json", "[]", "must be a JSON object"),
        ("instances_val.json", "", "must hold one JSON object"),
    ],
)
def test_damaged_annotations(cli, coco, synonyms, tmp_path, file, text, message):
    (path := coco / "annotations" / file).unlink()
    if text is not None:
        path.write_text(text)
    arguments = "eval", "chair", "--coco", coco, "--synonyms", synonyms, "--output", tmp_path
    error = cli(*arguments, "--model", tmp_path / "nowhere", fails=True)
    assert file in error
    assert message in error


@pytest.mark.parametrize(("returned", "status"), [(None, 0), (3, 3)])
def test_main_returns_the_commands_status(monkeypatch, returned, status):
    command = types.SimpleNamespace(run=lambda options: returned)
    monkeypatch.setitem(sys.modules, "tvai_mca.cli.describe", command)
    assert main(["describe"]) == status

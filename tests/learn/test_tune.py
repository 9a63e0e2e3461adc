"""`tvai-mca tune` on a tiny model."""

import json

import pytest
import torch

from tests.support.commands import SCENES, in_two_processes
from tvai_mca.cli import tune as command
from tvai_mca.eval.scene import Scene
from tvai_mca.learn.fit import Fit


@pytest.fixture
def tune(chair):
    pytest.importorskip("matplotlib")
    return "tune", *chair[2:]


@pytest.fixture
def looks(monkeypatch):
    """The name of each picture, as often as it is encoded and prefilled."""
    names, make = [], Scene.__init__

    def note(self, assistant, paths, positions):
        names.extend(path.stem for path in paths)
        make(self, assistant, paths, positions)

    monkeypatch.setattr(Scene, "__init__", note)
    return names


def learned(folder):
    stored = json.loads((folder / "learned.json").read_bytes())
    return torch.tensor([stored["gains"], stored["biases"]])


def images_in(folder):
    lines = (line for path in folder.glob("*.jsonl") for line in path.read_text().splitlines())
    return {json.loads(line)["image_id"] for line in lines}


@pytest.mark.parametrize("pool_bytes", [2**31, 1], ids=["one pool", "many"])
def test_it_encodes_each_photo_once_and_reports_on_others(
    cli, tune, looks, tmp_path, monkeypatch, pool_bytes
):
    monkeypatch.setattr(command, "_POOL_BYTES", pool_bytes)
    out = cli(*tune, "--output", tmp_path)
    assert "On 2 other photos" in out
    assert "not taught" in out
    assert "yes-or-no" in out
    assert sorted(map(int, looks)) == sorted(SCENES)
    assert not images_in(tmp_path / "choice") & images_in(tmp_path / "report")
    assert learned(tmp_path).shape == (2, 3, 2, 3)
    assert learned(tmp_path)[1].abs().min() > 0
    assert not learned(tmp_path)[0, ..., 2].any()
    assert (tmp_path / "tables.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("better", [True, False])
def test_it_writes_the_table_or_stock(cli, tune, model, coco, tmp_path, monkeypatch, better):
    monkeypatch.setattr(command, "objection", lambda *_: None if better else "it is worse")
    assert (
        "holds stock" in cli(*tune, "--alpha", 0.5, "--candidates", 4, "--output", tmp_path)
    ) != better
    shown = cli("describe", coco / "val/11.jpg", *model, "--preset", tmp_path / "settings.json")
    assert ("a table for each head" in shown) == better
    assert "alpha 0 " in shown
    assert "gamma 1," in shown


def test_a_run_that_is_cut_short_ends_as_a_whole_one_does(cli, tune, looks, tmp_path, monkeypatch):
    expected, save, folder = cli(*tune, "--output", tmp_path / "whole"), Fit._save, tmp_path / "cut"

    def fill_the_disk(self, state):
        if state["rounds"] == 4:
            raise OSError("No space left")
        save(self, state)

    with monkeypatch.context() as patch:
        patch.setattr(Fit, "_save", fill_the_disk)
        cli(*tune, "--output", folder, fails=True)
    assert cli(*tune, "--output", folder) == expected.replace("whole", "cut").replace(
        "ends_as_a_cut", "ends_as_a_whole"
    )
    assert torch.equal(learned(folder), learned(tmp_path / "whole"))
    looks.clear()
    cli(*tune, "--output", folder)
    assert not looks
    assert "other prompt" in cli(*tune, "--prompt", "Say.", "--output", folder, fails=True)
    cli(*tune, "--images", 3, "--output", folder)
    assert not torch.equal(learned(folder), learned(tmp_path / "whole"))


@pytest.mark.slow
def test_two_processes_learn_one_table_and_share_the_report(tune, tmp_path):
    out = in_two_processes(*tune, "--batch-size", 1, "--output", tmp_path)
    assert out.count("On 2 other photos") == 1
    assert len(images_in(tmp_path / "report")) == 2
    assert learned(tmp_path).any()
    assert len(list((tmp_path / "report").glob("tuned-*.jsonl"))) == 2


def test_the_users_own_classes_in_json_lines_or_csv(cli, model, coco, tmp_path):
    pytest.importorskip("inflect")
    rows = {f"val/{image}.jpg": ["Zebra crossing", *names] for image, names in SCENES.items()}
    lines = (json.dumps({"image": image, "objects": names}) for image, names in rows.items())
    (coco / "own.jsonl").write_text("\n".join(lines))
    lines = (f'{image},"{", ".join(names)}"' for image, names in rows.items())
    (coco / "own.csv").write_text("\r\n".join(["Image,Objects", *lines, ","]), encoding="utf-8-sig")
    for kind in ("jsonl", "csv"):
        cli("tune", *model, "--labels", coco / f"own.{kind}", "--output", tmp_path / kind)
    assert torch.equal(learned(tmp_path / "csv"), learned(tmp_path / "jsonl"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("l.csv", b"file,objects\nval/11.jpg,dog", "columns image and objects"),
        ("l.csv", b"image,objects\nval/11.jpg,dog,cat", "line 2 has too many fields"),
        ("l.csv", b'image;objects\nval/11.jpg;"dog', "not a CSV"),
        ("l.csv", b"image;objects\nval/11.jpg;dog, cat", "at least two images"),
        ("l.csv", b"image,objects\nval/11.jpg,caf\xe9", "UTF-8"),
        ("l.csv", b"image,objects\nval/99.jpg,dog", "no picture"),
        ("l.csv", b"image,objects\nval/11.jpg,", "names no object"),
        ("l.jsonl", b'{"image": "val/11.jpg", "objects": [3]}', "list of class names"),
        ("l.jsonl", b'{"image": "val/11.jpg"}', 'no "objects"'),
        ("l.jsonl", b'{"image": "val/11.jpg", "objects": ["dog"]}', "at least two images"),
    ],
)
def test_bad_labels_get_one_line(cli, coco, tmp_path, name, content, message):
    pytest.importorskip("inflect")
    (coco / name).write_bytes(content)
    assert message in cli("tune", "--labels", coco / name, "--output", tmp_path / "run", fails=True)


def test_it_keeps_a_settings_file_that_it_did_not_write(cli, coco, tmp_path):
    (tmp_path / "settings.json").write_text("mine")
    assert "not from this run" in cli("tune", "--coco", coco, "--output", tmp_path, fails=True)
    assert (tmp_path / "settings.json").read_text() == "mine"

"""Many arms in one folder, the table that is saved there, and scoring that folder."""

import json
import shutil

import pytest
from PIL import Image

from tests.support.commands import scores_in
from tvai_mca.cli.arms import Arm, parse_arm
from tvai_mca.cli.tables import Table
from tvai_mca.eval import questions
from tvai_mca.eval.question_files import read_questions

pytestmark = pytest.mark.xdist_group("commands")


@pytest.mark.parametrize(
    ("text", "arm"),
    [
        ("llava-1.5/captions", Arm("llava-1.5-captions", "llava-1.5/captions", {})),
        ("paper=llava-1.5/pope,gamma=1", Arm("paper", "llava-1.5/pope", {"gamma": 1})),
        ("runs/a b/learned.json", Arm("learned", "runs/a b/learned.json", {})),
        ("alpha=0.5", Arm("alpha-0.5", None, {"alpha": 0.5})),
        ("x=text-layers=5,7:9,beta=0", Arm("x", None, {"text_layers": (5, 7, 8), "beta": 0})),
    ],
)
def test_how_an_arm_is_spelled(text, arm):
    assert parse_arm(text) == arm


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        ("stock=off", "stock is always run"),
        ("a=off A=generic", "two arms are named a"),
        ("../a=off", "is no file, nor one of"),
        ("off,alfa=1", "no setting 'alfa'"),
        ("off,cutoff=2", "cutoff must be between"),
    ],
)
def test_a_bad_arm_is_named_before_a_model_loads(cli, tmp_path, arms, message):
    words = "eval", "pope", "--coco", tmp_path, "--output", tmp_path, "--arm", *arms.split()
    assert message in cli(*words, fails=True)


def test_only_new_arms_and_images_are_run(cli, chair, coco, synonyms, asked, tmp_path):
    folder = tmp_path / "run"
    chair = *chair, "--output", folder, "--images", 2
    cli(*chair, "--alpha", 2, "--text-layers", "0:3", "--arm", "a=generic,beta=1")
    assert len(asked) == 3 * 2
    out = cli(*chair, "--arm", "off", "--arm", "a=generic,beta=1")
    assert len(asked) == 4 * 2
    saved = json.loads((folder / "table.json").read_bytes())["arms"]
    assert list(saved) == ["stock", "tvai", "a", "off"]
    assert saved["off"]["length"] == saved["stock"]["length"] | {"change": 0}
    assert all(arm["tokens_per_second"] > 0 for arm in saved.values())
    assert "| `a` | 0.0<br>+0.0 | 0.0<br>+0.0 |" in (folder / "table.md").read_text("utf-8")
    with Image.open(folder / "table.png") as plot:
        assert len(plot.getcolors(2**24)) > 100
    assert scores_in(cli("score", "chair", folder, "--synonyms", synonyms)) == scores_in(out)

    assert "other settings for a (beta)" in cli(*chair, "--arm", "a=generic", fails=True)
    assert "other capitals" in cli(*chair, "--arm", "OFF=off", fails=True)
    assert "other num_beams" in cli(*chair, "--arm", "off", "--num-beams", 2, fails=True)
    assert "tvai" not in cli(*chair, "--images", 3, "--arm", "off")
    assert len(asked) == 4 * 2 + 2
    with (folder / "a.0.jsonl").open("a") as file:
        file.write('{"image_id": 1')
    before = {path: path.read_bytes() for path in folder.iterdir()}
    again = cli("score", "chair", folder, "--synonyms", synonyms, "--coco", coco)
    assert scores_in(again) == scores_in(out)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert "no result folder of `tvai-mca eval pope`" in cli("score", "pope", folder, fails=True)


def test_pope_saves_its_questions_and_keeps_a_users_table(cli, model, coco, tmp_path):
    folder, pope = tmp_path / "built", ("eval", "pope", *model, "--coco", coco)
    folder.mkdir()
    (folder / "table.md").write_text("mine")
    built = cli(*pope, "--output", folder)
    assert "18 questions about 3 images" in built
    assert (folder / "table.md").read_text() == "mine"
    saved = folder / "questions.json"
    read = cli(*pope, "--questions", saved, "--output", tmp_path / "read")
    assert scores_in(read) == scores_in(built) == scores_in(cli("score", "pope", folder))
    assert "18 answers" in cli("score", "pope", folder / "tvai.0.jsonl", "--questions", saved)
    assert "give --questions" in cli("score", "pope", folder / "tvai.0.jsonl", fails=True)
    cli(*pope, "--questions", saved, "--images", 1, "--output", folder)
    assert read_questions(saved) == read_questions(folder / "tvai.0.jsonl")
    both = cli("score", "pope", folder, shutil.copytree(folder, tmp_path / "copy"))
    assert f"{tmp_path}/copy/tvai: 18 answers" in both


def test_the_tables_numbers():
    labels, images = ["yes", "no"] * 2, [1, 1, 2, 2]
    said = {"stock": ["yes", "no", "yes", "no"], "a": ["yes", "no", "no", "yes"]}
    tallies = {arm: questions.tally(own, labels, images, "official") for arm, own in said.items()}
    rows = [{"tokens": 5, "seconds": 0.25}, {"tokens": 3, "seconds": 0.25}, {}]
    table = Table.of(tallies, {"a": rows})
    assert table.json()["a"]["accuracy"] == {"value": 0.5, "change": -0.5, "interval": (-1, 0)}
    assert table.speeds == {"stock": None, "a": 12}
    assert table.markdown().splitlines()[3].startswith("| `a` | 50.0<br>−50.0 [−100.0, +0.0] |")
    assert table.markdown().endswith("| 12.0 |")

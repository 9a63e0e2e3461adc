"""A result folder goes on from its own rows, and from nothing else."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.commands import scores_in
from tvai_mca.eval.assistant import Assistant
from tvai_mca.eval.records import as_record
from tvai_mca.eval.results import Results
from tvai_mca.eval.resuming import arms_of
from tvai_mca.eval.runner import digest
from tvai_mca.files import fingerprint

# Result folders that each release wrote, on the tiny model.
RELEASED = Path(__file__).with_name("released")
# The settings of an arm as release 0.1.0 wrote them.
OLD_SETTINGS = {
    "format": 1,
    "alpha": 0.2,
    "beta": 0.2,
    "gamma": 1.1,
    "text_layers": [0, 1],
    "image_layers": [1, 2],
    "positions": "raster",
    "instruction_start": None,
    "backend": None,
}
RUN = {"task": "chair", "images": [1, 2], "settings": {"tvai": OLD_SETTINGS}}
ROW = {"image_id": 1, "caption": "é\u2028"}


@pytest.fixture
def results(tmp_path):
    """A run that has the first of its two rows."""
    results = Results(tmp_path, "image_id")
    results.claim(RUN, {1: "first", 2: "second"})
    results.append("tvai", 0, [ROW])
    return results


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "run.json"}


def as_released(folder):
    """Leave out of `run.json` all that release 0.1.0 did not write."""
    stored = json.loads((folder / "run.json").read_bytes())
    arms = stored["run"]["settings"]
    arms |= {arm: {key: own[key] for key in OLD_SETTINGS} for arm, own in arms.items()}
    old = {key: stored[key] for key in ("format", "versions", "run")}
    (folder / "run.json").write_text(json.dumps(old))


@pytest.mark.parametrize("old", [False, True])
def test_other_files_are_neither_read_nor_changed(results, tmp_path, old):
    if old:
        as_released(tmp_path)
    names = "my_notes", "my_notes.0", "tvai.old", "tvai.0.old", "tvai.0 copy", "tvai.20250101"
    for name in names if old else (*names, "tvai.1"):
        (tmp_path / f"{name}.jsonl").write_text(
            '{"image_id": 1, "caption": "mine"}\n{"image_id": 2}'
        )
    before = contents(tmp_path)
    results.claim(RUN)
    assert results.read("tvai") == {1: ROW}
    assert contents(tmp_path) == before


def test_a_run_starts_beside_other_files_and_takes_none_over(tmp_path):
    for name in ("my_notes.jsonl", "tvai.1.jsonl"):
        (tmp_path / name).write_text("mine")
    before, results = contents(tmp_path), Results(tmp_path, "image_id")
    results.claim(RUN)
    with pytest.raises(ValueError, match=r"tvai\.1\.jsonl is not from this run"):
        results.claim(RUN, processes=2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("end", ["", "\r", '\n{"image_id": 3, "caption": "}'])
def test_a_last_row_is_kept_if_it_is_whole(results, tmp_path, end):
    (tmp_path / "tvai.0.jsonl").write_text(json.dumps(ROW) + end)
    assert results.read("tvai") == {1: ROW}
    results.claim(RUN)
    results.append("tvai", 0, [{"image_id": 2}])
    assert results.read("tvai") == {1: ROW, 2: {"image_id": 2}}


def test_stock_comes_first_in_a_file_with_sorted_keys():
    run = as_record({"settings": dict.fromkeys(["pai", "stock", "b"], OLD_SETTINGS)}, "run")
    assert list(arms_of(run)) == ["stock", "pai", "b"]


def test_only_a_picture_that_has_no_row_may_change(results):
    results.claim(RUN, {1: "first", 2: "mended"})
    with pytest.raises(ValueError, match="other pictures, as for image_id 1"):
        results.claim(RUN, {1: "another", 2: "mended"})


def test_images_may_be_more_or_fewer_but_not_others(results):
    for images in ([1, 2, 3], [1]):
        results.claim(RUN | {"images": images})
    with pytest.raises(ValueError, match="other images"):
        results.claim(RUN | {"images": [1, 4]})


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("tvai.0.jsonl", '{"caption": "x"}\n', 'record 1 has no "image_id"'),
        ("tvai.0.jsonl", "[1]\n", "must be a JSON object"),
        ("tvai.0.jsonl", '{"image_id": 1}\n{"image_id": 1, "caption": "x"}\n', "the same image_id"),
        ("run.json", "[]", "must be a JSON object"),
        ("run.json", '{"format": 1, "run": 3}', "must be a JSON object"),
        ("run.json", '{"format": 1, "run": {"settings": {"tvai": {"alpha": "x"}}}}', "alpha"),
        ("run.json", '{"format": 2}', "upgrade"),
    ],
)
def test_a_damaged_file_is_named(results, tmp_path, file, text, message):
    (tmp_path / file).write_text(text)
    with pytest.raises(ValueError, match=f"{file}.*{message}"):
        results.claim(RUN)


def test_format_1_results_open_whole(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "versions": {}, "run": RUN}))
    (tmp_path / "tvai.1.jsonl").write_text(json.dumps(ROW, ensure_ascii=False) + "\n", "utf-8")
    results = Results(tmp_path, "image_id")
    assert results.read("tvai") == {1: ROW}
    results.claim(RUN, {1: "first", 2: "second"})
    assert results.read("tvai") == {1: ROW}


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
@pytest.mark.parametrize(("task", "had", "per_image"), [("chair", 3, 1), ("pope", 1, 6)])
def test_a_released_folder_is_scored_and_goes_on_but_not_with_other_pictures(
    cli, model, tiny_model, coco, synonyms, tmp_path, asked, release, task, had, per_image
):
    folder = shutil.copytree(RELEASED / release / task, tmp_path / "run")
    before = contents(folder)
    stored = json.loads((folder / "run.json").read_bytes())
    # The tiny model and the pictures are made anew, and their bytes depend on library releases.
    assistant = Assistant(str(tiny_model), "float32", torch.device("cpu"), False)
    stored["run"] |= {"model": assistant.name, "weights": fingerprint(assistant.model)}
    for key in stored.get("pictures", ()):
        stored["pictures"][key] = digest(coco / f"val/{key if task == 'chair' else 12}.jpg")
    (folder / "run.json").write_text(json.dumps(stored))

    truth = ("--coco", coco, "--synonyms", synonyms) if task == "chair" else ()
    scored = scores_in(cli("score", task, folder, *truth))
    row = {"chair": "length (words) 3.33 3.67 +0.33", "pope": "F1 (%) 66.67 66.67 +0.00"}[task]
    assert " ".join(scored[3][:5]) == row
    command = "eval", task, *model, *truth, "--coco", coco, "--output", folder
    command = *command, "--alpha", 2, "--text-layers", "0:3", "--images", had + 1
    assert f"{had + 1} images" in cli(*command, "--arm", "generic")
    assert len(asked) == (2 + had + 1) * per_image  # the old arms' new image, and the new arm
    assert all(contents(folder)[name].startswith(old) for name, old in before.items())
    shutil.copy(coco / "val/11.jpg", coco / "val/12.jpg")
    assert "other pictures" in cli(*command, fails=True)

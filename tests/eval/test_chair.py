import hashlib
import json

import numpy as np
import pytest
import torch

import tvai_mca
from tests.support.smolvlm import DATA, needs_data
from tvai_mca.eval import objects
from tvai_mca.eval.tally import Tally


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("baby elephant", ["elephant"]),
        ("A baby and adult dogs", ["person", "dog"]),
        ("hot dog", ["hot dog"]),
        ("Hot dogs for the puppies.", ["hot dog", "dog"]),
        ("seat of the toilet", ["toilet"]),
        ("seats", ["chair"]),
        ("train tracks", []),
        ("a passenger jet, a passenger train and a passenger", ["airplane", "train", "person"]),
        ("two men, the woman's knives", ["person", "person", "knife"]),
        ("buses, a bus, skis and wine glasses", ["bus", "bus", "skis", "wine glass"]),
        ("tied up and seated, a dog-shaped cloud", []),
    ],
)
def test_mentions(synonyms, text, classes):
    assert objects.load_vocabulary(synonyms).mentions(text) == classes


def test_scores(synonyms):
    captions = ["A man, a dog and a dog.", "A bus.", "Nothing."]
    score = tvai_mca.eval.chair(
        captions, [{"person"}, {"bus", "train"}, {"tie"}], synonyms=synonyms
    )
    assert (score.chair_s, score.chair_i, score.recall, score.length) == (
        1 / 3,
        2 / 4,
        2 / 4,
        10 / 3,
    )


@pytest.mark.parametrize("captions", [[], [""], ["Nothing is here."]])
def test_no_mention_is_zero(synonyms, captions):
    score = tvai_mca.eval.chair(captions, [set()] * len(captions), synonyms)
    assert (score.chair_s, score.chair_i, score.recall, score.repetition) == (0, 0, 0, 0)


def test_repeats_count_unless_dropped_and_always_show(synonyms):
    arguments = ["A bus. " + "There is a big dog. " * 20], [{"bus"}], synonyms
    raw, dropped = (tvai_mca.eval.chair(*arguments, drop_repeats=drop) for drop in (False, True))
    assert (raw.chair_i, raw.length, dropped.chair_i, dropped.length) == (20 / 21, 102, 1 / 2, 7)
    assert raw.repetition == dropped.repetition == 92 / 99


def test_bad_arguments(synonyms):
    with pytest.raises(ValueError, match="same length"):
        tvai_mca.eval.chair(["a", "b"], [set()], synonyms)
    with pytest.raises(ValueError, match="unicorn"):
        tvai_mca.eval.chair(["a"], [{"unicorn"}], synonyms)


@needs_data
def test_published_scores():
    lines = (DATA / "chair/llava15_opera_500.jsonl").read_bytes().splitlines()
    captions, truth = zip(
        *((r["caption"], r["truth"]) for r in map(json.loads, lines)), strict=True
    )
    score = tvai_mca.eval.chair(captions, truth, DATA / "chair/synonyms.txt")
    actual = score.chair_s, score.chair_i, score.recall
    assert actual == pytest.approx((0.446, 0.1270, 0.7919), abs=0.01)


def test_synonyms_are_fetched_once_and_held_to_their_hash(synonyms, tmp_path, monkeypatch):
    source = tmp_path / "served.txt"
    source.write_bytes(synonyms.read_bytes())
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    monkeypatch.setattr(objects, "SYNONYMS_URL", source.as_uri())
    with pytest.raises(OSError, match=r"hash.*--synonyms"):
        objects.load_vocabulary(None)
    monkeypatch.setattr(objects, "SYNONYMS_SHA256", hashlib.sha256(source.read_bytes()).hexdigest())
    assert objects.load_vocabulary(None).mentions("a puppy") == ["dog"]
    source.unlink()
    assert objects.load_vocabulary(None).mentions("a puppy") == ["dog"]


def test_intervals_are_paired():
    """Images differ a lot and every one gains 1, so only a paired interval is the point 1."""
    base = np.stack([np.arange(50) ** 2, np.ones(50)], axis=1)
    assert Tally({"x": base + np.array([1, 0])}).intervals(Tally({"x": base}))[
        "x"
    ] == pytest.approx((1, 1))
    coins = np.stack([np.arange(400) % 2, np.ones(400)], axis=1)
    low, high = Tally({"x": coins}).intervals(Tally({"x": coins * [0, 1]}))["x"]
    assert (low, high) == pytest.approx((0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025), abs=0.005)


ROWS = [
    {"image_id": "1290", "caption": "A dog\u2019s café bus."},
    {"image_id": 14.0, "caption": "An elephant."},
]
SAVED = {
    "lines": "\n".join(map(json.dumps, ROWS)).encode(),
    "array": json.dumps(ROWS, indent=2).encode(),
    "windows": "\r\n\r\n".join(json.dumps(r, ensure_ascii=False) for r in ROWS).encode("utf-8-sig"),
    "powershell": json.dumps(ROWS, ensure_ascii=False).encode("utf-16"),
}


@pytest.mark.parametrize("form", SAVED)
def test_score_command(cli, coco, synonyms, tmp_path, form):
    (tmp_path / "c.json").write_bytes(SAVED[form])
    out = cli("score", "chair", tmp_path / "c.json", "--coco", coco, "--synonyms", synonyms)
    assert [line.split()[-1] for line in out.splitlines()[2:]] == [
        "50.00",
        "33.33",
        "100.00",
        "3.50",
        "0.00",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"image_id": 7, "caption": "x"}', "image 7 has no annotation"),
        ('{"image_id": 11}', 'record 1 has no "caption"'),
        ('{"image_id": 11, "caption": null}', "must be text"),
        ('{"image_id": 11, "caption": "x"}\n{"image_id": 1', "line 2"),
        ("[3]", "must be a JSON object"),
        ("", "is empty"),
    ],
)
def test_score_command_names_what_is_wrong(cli, coco, synonyms, tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    arguments = "score", "chair", tmp_path / "c.json", "--coco", coco, "--synonyms", synonyms
    assert message in cli(*arguments, fails=True)

import hashlib
import json

import numpy as np
import pytest
import torch

import tvai_mca
from tests.support.smolvlm import DATA, needs_data
from tvai_mca.eval import objects
from tvai_mca.eval.coco import Coco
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
        ("It is hot. Dogs lie in the shade.", ["dog"]),
        ("a baby, dogs; a train (tracks) and wine: glasses", ["person", "dog", "train"]),
        ("hot\N{EM DASH}dogs, hot - dogs, hot\ndogs, hot\N{HORIZONTAL ELLIPSIS} dogs", ["dog"] * 4),
        ("a _dog_, a __bus__ and a **hot dog**", ["dog", "bus", "hot dog"]),
        ("a wine_glass and a hot\N{NO-BREAK SPACE}dog", ["wine glass", "hot dog"]),
        ("a toilet, and a baby seat dog", ["toilet", "person", "dog"]),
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
    pytest.importorskip("inflect")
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
        pytest.param("[" * 10**6 + "]" * 10**6, "c.json is not JSON", id="deep"),
        ('{"image_id": "IMG_0011.jpg", "caption": "x"}', "IMG_0011.jpg has no annotation"),
    ],
)
def test_score_command_names_what_is_wrong(cli, coco, synonyms, tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    arguments = "score", "chair", tmp_path / "c.json", "--coco", coco, "--synonyms", synonyms
    assert message in cli(*arguments, fails=True)


@pytest.fixture
def score(cli, synonyms, tmp_path, monkeypatch):
    """Write files of JSON Lines and score them. Returns the words of each printed line."""
    monkeypatch.chdir(tmp_path)

    def run(files, *options):
        for name, rows in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        out = cli("score", "chair", *files, "--synonyms", synonyms, *options)
        return [line.split() for line in out.splitlines()]

    return run


@pytest.mark.parametrize(
    "row",
    [
        {"question_id": 0, "image_id": "000000000014.jpg", "text": "An elephant."},
        {"image_id": "COCO_val2014_000000000014.jpg", "caption": "An elephant."},
        {"image_id": "COCO_val2014_000000000014", "text": "A bus?", "answer": "An elephant."},
        {"image": "C:\\coco\\val\\14.jpg", "response": "An elephant."},
        {"sentences": [{"image_id": 14, "caption": "An elephant.", "mscoco_gt_words": []}]},
        {"overall": {}, "imgToEval": {"14": {"image_id": 14, "caption": "An elephant."}}},
    ],
)
def test_published_layouts(score, coco, row):
    _, _, chair_s, _, recall, *_ = score({"c.json": [row]}, "--coco", coco)
    assert (chair_s[-1], recall[-1]) == ("0.00", "100.00")


def test_a_listed_file_name_wins_over_the_number_in_it(coco):
    path = coco / "annotations/instances_val.json"
    path.write_text(path.read_text().replace('"11.jpg"', '"0012.jpg"'))
    assert [Coco(coco).find(name, "") for name in ("val/0012.jpg", "012.jpg")] == [11, 12]


def test_the_usual_scorers_output_brings_its_truth(score):
    rows = [{"image_id": 1, "caption": "A dog on a bus.", "mscoco_gt_words": ["bus"]}]
    lines = score({"c.json": [{"sentences": rows, "overall_metrics": {"CHAIRs": 0}}]})
    assert [line[-1] for line in lines[2:5]] == ["100.00", "50.00", "100.00"]


def dogs(caption, *images):
    return [{"image_id": image, "caption": caption, "truth": ["dog"]} for image in images]


def test_each_run_gets_a_column_and_its_parts_are_joined(score):
    files = {
        "a/tvai.0.jsonl": dogs("A dog.", 1),
        "a/tvai.1.jsonl": dogs("A bus.", 2),
        "b/tvai.0.jsonl": dogs("A dog.", 2) + dogs("A bus.", 1),
        "b/stock.0.jsonl": dogs("A bus.", 1, 2),
    }
    *sizes, _, chair_s = score(files)[:5]
    assert [size[:2] for size in sizes] == [
        [name, "2"] for name in ("a/tvai.*.jsonl:", "b/tvai.0.jsonl:", "b/stock.0.jsonl:")
    ]
    assert " ".join(chair_s[2:]) == (
        "50.00 50.00 100.00 +0.00 [-100.00, +100.00] +50.00 [+0.00, +100.00]"
    )


@pytest.mark.parametrize(
    ("names", "images"), [(("a.jsonl", "b.jsonl"), [3]), (("run_1.jsonl", "run_2.jsonl"), [2, 3])]
)
def test_runs_on_other_images_are_neither_blended_nor_compared(score, names, images):
    files = dict(zip(names, (dogs("A dog.", 1, 2), dogs("A bus.", *images)), strict=True))
    assert score(files)[2:4] == [list(names), ["CHAIRs", "(%)", "0.00", "100.00"]]


def test_one_image_gets_a_change_without_an_interval(score):
    lines = score({"a.jsonl": dogs("A dog.", 1), "b.jsonl": dogs("A bus.", 1)})
    assert (lines[2][-1], lines[3][2:]) == ("change", ["0.00", "100.00", "+100.00"])

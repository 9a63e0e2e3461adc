import json

import pytest

import tvai_mca
from tests.eval.conftest import SCENES
from tests.support.smolvlm import DATA, needs_data
from tvai_mca.eval.coco import Coco
from tvai_mca.eval.question_files import NEGATIVES, build_questions, read_questions
from tvai_mca.eval.questions import says_yes

QUESTIONS = [
    {"question_id": n, "image": f"{n // 3}.jpg", "text": f"Is there a {n}?", "label": label}
    for n, label in enumerate(["yes", "no"] * 3, 1)
]
SAID = ["Yes", "No", "Yes", "Yes", "Yes", "No."]


def test_scores():
    answers = ["Yes"] * (1183 + 31) + ["No"] * (1379 + 317)
    score = tvai_mca.eval.pope(answers, ["yes"] * 1183 + ["no"] * (31 + 1379) + ["yes"] * 317)
    assert (score.f1, score.accuracy) == pytest.approx((0.871776, 0.880412), abs=5e-7)
    assert (score.precision, score.recall, score.yes_ratio) == (
        1183 / 1214,
        1183 / 1500,
        1214 / 2910,
    )


def test_rules_and_unclear_answers():
    answers = ["", "maybe", "yes.", "NO", "There isn't one.", "Yes. It is not red."]
    assert [says_yes(answer, "official") for answer in answers] == [True] * 6
    assert [says_yes(answer, "tvai") for answer in answers] == [True] * 3 + [False] * 3
    assert tvai_mca.eval.pope(answers, ["yes"] * 6).unclear == 4 / 6
    assert tvai_mca.eval.pope(answers, ["yes"] * 6, "tvai").unclear == 2 / 6


def test_all_no_is_defined():
    score = tvai_mca.eval.pope(["No", "No"], ["yes", "no"])
    assert (score.accuracy, score.precision, score.recall, score.f1) == (0.5, 0, 0, 0)


@pytest.fixture
def score(cli, tmp_path):
    def run(answers, questions=QUESTIONS, fails=False):
        for name, rows in (("q.json", questions), ("a.json", answers)):
            (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return cli(
            "score", "pope", tmp_path / "a.json", "--questions", tmp_path / "q.json", fails=fails
        )

    return run


def answers(layout):
    return [layout(question, said) for question, said in zip(QUESTIONS, SAID, strict=True)]


BY_ID = answers(lambda q, said: {"question_id": q["question_id"], "text": said})
IN_ORDER = answers(lambda q, said: {"question": q["text"], "answer": said})


def test_every_layout_gives_the_same_scores(score):
    expected = score(BY_ID)
    assert expected.splitlines()[2].split()[-1] == "83.33"
    by_image = answers(
        lambda q, a: {"image": q["image"], "prompt": q["text"] + " Be brief.", "ans": a}
    )
    grouped = [{"image": "0.jpg"} | {k: [q[k] for q in QUESTIONS] for k in ("text", "label")}]
    assert score(BY_ID[::-1]) == score(IN_ORDER) == score(by_image[::-1]) == expected
    assert score(BY_ID, grouped) == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (BY_ID[:5], "6 questions, but 5 answers"),
        ([row | {"question_id": row["question_id"] - 1} for row in BY_ID], "question 6 has no"),
        ([*BY_ID[:5], BY_ID[0]], "question 6 has no"),
        (IN_ORDER[::-1], "answers another question"),
    ],
)
def test_mismatched_answers_are_refused(score, rows, message):
    assert message in score(rows, fails=True)


@needs_data
def test_both_published_forms_hold_the_same_questions():
    official, grouped = (
        read_questions(DATA / f"pope/{n}_adversarial_head.json") for n in ("official", "grouped")
    )
    assert official[:6] == grouped[:6]


@pytest.mark.parametrize("negatives", NEGATIVES)
def test_built_questions(coco, negatives):
    questions = build_questions(Coco(coco), negatives, 10, seed=0)
    assert [q.label for q in questions] == ["yes", "no"] * 9
    for q in questions:
        name = q.text.split(" ", 3)[3].removesuffix(" in the image?")
        assert (name in SCENES[int(q.image[:-4])]) == (q.label == "yes")
    first_no = next(q.text for q in questions if q.image == "12.jpg" and q.label == "no")
    assert negatives == "random" or first_no == "Is there a dog in the image?"


def test_the_sample_does_not_depend_on_the_files_order(coco):
    before, path = Coco(coco).sample(3, seed=1), coco / "annotations/instances_val.json"
    data = json.loads(path.read_text())
    path.write_text(json.dumps(data | {"images": data["images"][::-1]}))
    assert Coco(coco).sample(3, seed=1) == before != Coco(coco).sample(3, seed=2)

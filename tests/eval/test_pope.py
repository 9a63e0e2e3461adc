import json

import pytest

import tvai_mca
from tests.support.commands import SCENES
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


@pytest.mark.parametrize("rule", ["official", "tvai"])
def test_any_space_ends_a_word(rule):
    answers = ["No\n", "No\nThere is none", "No,\N{NO-BREAK SPACE}never"]
    assert not any(says_yes(answer, rule) for answer in answers)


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
        (QUESTIONS, 'has the question, but no "answer"'),
        ([row | {"text": None} for row in BY_ID], '"text" must be text'),
    ],
)
def test_mismatched_answers_are_refused(score, rows, message):
    assert message in score(rows, fails=True)


def llava_file(prompts=True):
    """Three splits, of which the second has QUESTIONS' objects and SAID's answers."""
    rows = []
    for split in range(3):
        for question, said in zip(QUESTIONS, SAID, strict=True):
            own = split == 1 or question["label"] == "yes"
            prompt = (question["text"] if own else "Is there a cat?") + "\nAnswer with one word."
            row = {"question_id": split * 10**7 + question["question_id"]}
            row["text"] = said if split == 1 else "No"
            rows.append(row | {"prompt": prompt} if prompts else row)
    return rows


def test_the_split_that_answers_the_questions_is_scored_and_named(score):
    size, table = score(llava_file()[::-1]).split("\n", 1)
    assert "split 2 of 3 (ids 10000001 to 10000006)" in size
    assert table == score(BY_ID).split("\n", 1)[1]
    assert score(llava_file()[6:12]) == score(BY_ID)


def test_no_split_is_guessed(score):
    assert "fit these questions alike" in score(llava_file(prompts=False), fails=True)
    error = score(llava_file()[:6] + llava_file()[12:], fails=True)
    assert "no split" in error
    assert "Is there a cat?" in error


@pytest.mark.parametrize("key", ["question_id", "image", None])
@pytest.mark.parametrize(
    ("asked", "typed", "same"),
    [
        ("an umbrella in the image?", "an umbrella in the imange?", True),
        ("an umbrella in the imange?", "a Umbrela in teh image", True),
        ("a car in the image?", "a cat in the image?", False),
        ("a dog in the image?", "a hot dog in the image?", False),
        ("a teddy bear in the image?", "a bear in the image?", False),
        ("a toaster in the image?", "a coaster in the imange?", False),
        ("a bird in the image?", "a bird in the cage?", False),
    ],
)
def test_a_typing_error_passes_and_another_object_does_not(score, key, asked, typed, same):
    question = QUESTIONS[0] | {"text": f"Is there {asked}"}
    answer = {"prompt": f"Is there {typed}", "text": "Yes"} | ({key: question[key]} if key else {})
    out = score([answer], [question], fails=not same)
    if same:
        assert out.splitlines()[2].split()[-1] == "100.00"
    else:
        assert asked in out
        assert typed in out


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

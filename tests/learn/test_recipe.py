"""The parts of learning: which tokens name what, which way the losses push, and the dial."""

import numpy as np
import pytest
import torch

from tests.support import smolvlm
from tvai_mca.eval.objects import load_vocabulary
from tvai_mca.eval.tally import Tally
from tvai_mca.learn import losses
from tvai_mca.learn.choose import choose_mix, objection
from tvai_mca.learn.names import Names


@pytest.fixture
def marked(synonyms):
    """The marked tokens of a text: + for a fresh present object, and - for an absent one."""
    tokenizer = smolvlm.processor().tokenizer
    classes = ["dog", "hot dog", "person", "fire hydrant", "quokka"]
    names = Names(load_vocabulary(synonyms).of_classes(classes), tokenizer)

    def mark(text, present, seen=()):
        names.observe([tokenizer.encode(own) for own in seen])
        tokens, columns = tokenizer.encode(text), names.tokens.tolist()
        pairs = zip(tokens, *names.marks(tokens, present), strict=True)
        return [
            sign + tokenizer.decode(token).strip()
            for token, *rows in pairs
            for sign, row in zip("+-", rows, strict=True)
            if token in columns and row[columns.index(token)]
        ]

    return mark


def test_a_present_object_counts_once_and_an_absent_one_always(marked):
    text = "A man and a woman, two dogs, a puppy and a bus"
    assert marked(text, {"person"}) == ["+man", "-dogs", "-puppy"]


def test_a_name_of_several_tokens_counts_where_the_model_commits_to_it(marked):
    assert marked("A quokka", {"quokka"}, seen=["A quokka"]) == ["+qu"]
    assert marked("A quokka", set(), seen=["A quaking"] * 2) == ["-ok"]
    assert marked("A fire hydrant", set(), seen=["A fire hydrant"]) == ["-fire"]
    assert marked("A fire hydrant or a fire", set(), seen=["A fire"]) == ["-hyd"]
    assert marked("A hot dog and a dog", {"hot dog"}, seen=["A hot day"]) == ["+dog", "-dog"]


def test_repeats_are_the_tokens_that_followed_the_same_two_before():
    assert losses.repeats([1, 2, 3, 1, 2, 4, 1, 2, 5]).T.tolist() == [[5, 3], [8, 3], [8, 4]]


def test_the_caption_loss_favours_present_objects_and_otherwise_stock():
    stock, none = torch.zeros(1, 5), torch.zeros(1, 2, dtype=torch.bool)
    plain = losses.Marks(torch.tensor([0, 1]), none, none, losses.repeats([]), torch.tensor([4]))

    def push(marks, logits):
        loss = losses.caption_loss(logits.requires_grad_(), stock, marks, losses.Charges(2, 1))
        return -torch.autograd.grad(loss, logits)[0][0]

    assert push(plain, stock.clone()).abs().max() < 1e-6
    assert push(plain, torch.tensor([[0.0, 0, 0, 0, -1]]))[4] > 0.1
    good, bad = torch.eye(2, dtype=torch.bool)[:, None]
    pushed = push(
        plain._replace(good=good, bad=bad, repeats=torch.tensor([[0], [2]])), stock.clone()
    )
    assert pushed[0] > pushed[3] > 0 > pushed[2] > pushed[1]


def test_the_question_loss_favours_the_true_answer():
    logits = torch.zeros(2, 3, requires_grad=True)
    losses.question_loss(
        logits, torch.tensor([True, False]), torch.tensor([0]), torch.tensor([1])
    ).backward()
    assert (-logits.grad).sign().tolist() == [[1, -1, -1], [-1, 1, -1]]


@pytest.mark.parametrize(("recall", "expected"), [(1, 0.5), (0.9, 0.75), (0.5, 1), (1.5, 0)])
def test_the_dial_keeps_the_recall_that_is_asked_for(recall, expected):
    def tally(found):
        return Tally({"recall": np.array([[found, 10]] * 9)})

    assert choose_mix(tally(5), {0: tally(6), 0.5: tally(5), 1: tally(4)}, recall) == expected


@pytest.mark.parametrize(
    ("scores", "recall", "expected"),
    [
        ((1, 5, 8), 1, None),
        ((2, 9, 9), 1, "it invents no fewer objects"),
        ((0, 0, 8), 1, "it loses too much recall"),
        ((1, 4, 8), 0.7, None),
        ((1, 5, 7), 1, "it answers questions worse"),
    ],
)
def test_a_table_must_beat_stock_without_a_clear_loss(scores, recall, expected):
    def tally(invented, found, right):
        counts = {"chair_s": invented, "chair_i": invented, "recall": found, "accuracy": right}
        return Tally({name: np.array([[count, 10]] * 9) for name, count in counts.items()})

    part = {"stock": tally(2, 5, 8), "tuned": tally(*scores)}
    assert objection([part, part], recall) == expected

"""What learning minimises."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

# The weights of the distance from stock: on every token, on the first few, which set an answer's
# style, and on the choice to end. Much more on every token, and nothing is learned.
_DRIFT, _STYLE, _LENGTH = 0.03, 0.3, 1.0
_STYLE_TOKENS = 2
# The weight of answering a question with something other than yes or no.
_EVASION = 0.1
_NEVER = -1e4


class Charges(NamedTuple):
    """The price of the chance to name an absent object, to repeat three tokens, and to name a
    present object for the first time."""

    absent: float
    repeat: float
    found: float = 0.0


class Marks(NamedTuple):
    """What is known of the T tokens of a caption.

    names: (K,), the tokens that can name an object. `good` and `bad`, (T, K), say which of them
        would name a present object for the first time, and which an absent one.
    repeats: (2, n), the places and the tokens that would repeat a run of three.
    ends: the tokens that end an answer.
    """

    names: Tensor
    good: Tensor
    bad: Tensor
    repeats: Tensor
    ends: Tensor


def repeats(caption: Sequence[int]) -> Tensor:
    pairs: list[tuple[int, int]] = []
    followers: dict[tuple[int, ...], set[int]] = {}
    for place, token in enumerate(caption):
        earlier = followers.setdefault(tuple(caption[max(0, place - 2) : place]), set())
        pairs += [(place, other) for other in sorted(earlier)]
        earlier.add(token)
    return torch.tensor(pairs, dtype=torch.long).view(-1, 2).T


def caption_loss(logits: Tensor, stock_logits: Tensor, marks: Marks, charges: Charges) -> Tensor:
    """From the (T, vocabulary) logits of the model that learns and of the stock one."""
    ours = logits.log_softmax(dim=1, dtype=torch.float32)
    stock = stock_logits.softmax(dim=1, dtype=torch.float32)
    names, ends = ours[:, torch.cat([marks.names, marks.ends])].tensor_split([len(marks.names)], 1)
    good, bad = (
        names.masked_fill(~own, _NEVER).logsumexp(dim=1) for own in (marks.good, marks.bad)
    )
    # Where the stock model is about to name an object, prefer a present one that is still unnamed.
    about_to = (stock[:, marks.names] * (marks.good | marks.bad)).sum(dim=1)
    choice = torch.where(marks.good.any(dim=1), about_to * softplus(bad - good), bad.exp())
    chances = bad.exp(), ours[tuple(marks.repeats)].exp(), good.exp()
    charged = sum(price * chance.sum() for price, chance in zip(charges, chances, strict=True))

    drift = -torch.linalg.vecdot(stock, ours)
    end, stock_end = ends.logsumexp(dim=1).clamp(max=-1e-6), stock[:, marks.ends].sum(dim=1)
    length = -stock_end * end - (1 - stock_end) * torch.log(-end.expm1())
    distance = _DRIFT * drift.sum() + _STYLE * drift[:_STYLE_TOKENS].sum() + _LENGTH * length.sum()
    return choice.sum() + charged + distance


def question_loss(logits: Tensor, present: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """From the (questions, vocabulary) logits of each answer's first token."""
    ours = logits.log_softmax(dim=1, dtype=torch.float32)
    log_yes, log_no = ours[:, yes].logsumexp(dim=1), ours[:, no].logsumexp(dim=1)
    wrong = softplus(torch.where(present, log_no - log_yes, log_yes - log_no))
    return (wrong - _EVASION * log_yes.logaddexp(log_no)).sum()

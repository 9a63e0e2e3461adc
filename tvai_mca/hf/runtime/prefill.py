"""Planning a prefill: which rows the decoder runs, and what each of them sees."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from tvai_mca.hf.models.anatomy import Anatomy, head_share
from tvai_mca.hf.models.families import Blocks, family_of
from tvai_mca.hf.models.template import image_marks_of
from tvai_mca.hf.runtime import refusals
from tvai_mca.hf.runtime.history import History, continue_history
from tvai_mca.hf.runtime.observer import Observer, Sight, observer_of
from tvai_mca.hf.runtime.passes import Placed, Prefill, Route, to_device
from tvai_mca.hf.runtime.recurrent import StandIn, States
from tvai_mca.hf.runtime.request import Request
from tvai_mca.hf.runtime.rows import Rows, take
from tvai_mca.hf.runtime.sequence import Checkpoint, Sequence
from tvai_mca.method.boosts import Boost, is_boosting, layer_boosts
from tvai_mca.method.branch import Branch, OwnPrompt, Twins
from tvai_mca.method.tokens import Tokens
from tvai_mca.plan import Fork, Keys, Plan, Window, spread


@dataclasses.dataclass(frozen=True)
class Course:
    """What a prefill does, in tokens. The decoder's rows are

        | run again: first ... past | new: past ... length | the branch's twins |

    boosted: (B, length), True for the tokens that take the boost, if there is one.
    generated: whether the one new token continues an answer, and is not more prompt.
    """

    history: History
    first: int
    past: int
    boosted: Tensor
    boosts: bool
    generated: bool
    ends_prompt: bool
    branch: Branch | None

    @property
    def twins(self) -> Twins | None:
        return self.branch if isinstance(self.branch, Twins) else None

    @property
    def row_tokens(self) -> Tensor:
        """(B, rows): the token that each row stands for."""
        tokens = self.history.tokens.indices[:, self.first :]
        return tokens if self.twins is None else torch.cat([tokens, self.twins.tokens], dim=1)

    @property
    def last_rows(self) -> Tensor:
        """(B, branches): the row of each entry's last real token, and that of its twin."""
        tokens = self.history.tokens
        twin = [] if self.twins is None else [tokens.length + self.twins.last]
        return torch.cat([tokens.last_real(), *twin], dim=1) - self.first

    @property
    def first_changed(self) -> int:
        """The first token whose keys feel the boost."""
        tokens = self.history.tokens
        changed = tokens.indices.masked_fill(~tokens.sees(self.boosted), tokens.length - 1)
        return max(self.first, int(changed.min()))


def chart(decoder: Any, request: Request, sequence: Sequence | None, opens: Tensor) -> Course:
    """Read the new tokens, and decide what to do with them. `opens` is (B, new tokens)."""
    config, settings, generating = decoder.tvai_config, request.settings, request.generating
    past = 0 if sequence is None else sequence.length
    before = sequence.history if sequence is not None and past else None
    checkpoint = None if sequence is None else sequence.checkpoint
    new = range(past, past + opens.shape[1])
    plain_call = generating is None and request.boost_from is None
    generated = plain_call and before is not None and len(new) == 1 and not sequence.torn  # type: ignore[union-attr]
    ends_prompt = generating is None or new.stop >= generating.prompt_length

    boosts = not decoder.training and is_boosting(settings, decoder.config.num_hidden_layers)
    contrasts = generating is not None and settings.gamma != 1 and not decoder.training
    needs_images = contrasts and settings.against != "plain"
    labelled = boosts or needs_images or observer_of(config) is not None
    history = continue_history(
        before, request, config, new, opens, labelled=labelled, generated=generated
    )
    first = past if checkpoint is None or generated else checkpoint.token
    refusals.check_tokens(
        history, request, decoder, first, past, family_of(config).blocks_of(config)
    )

    tokens, branch = history.tokens, None
    boosted = (
        tokens.is_last() if request.boost_from is None else tokens.indices >= request.boost_from
    )
    if generating is not None and ends_prompt:
        if history.active and contrasts:
            refusals.check_contrast(decoder, request, tokens, past)
            branch = _branch(settings.against, tokens, config)
        needed = branch.twinned(tokens) if isinstance(branch, Twins) else boosted
        if needed[:, :first].any():
            raise ValueError(
                "generate needs the end of every row's prompt among the tokens that it runs last. "
                "Pad on the left, and give each row at least one token that is not in the cache, "
                "or under contrast as many as any row's last block or image has."
            )
    boosts = boosts and history.active and ends_prompt
    return Course(history, first, past, boosted, boosts, generated, ends_prompt, branch)


def _branch(against: str, tokens: Tokens, config: Any) -> Branch:
    if against == "no_image":
        return OwnPrompt.without_images(tokens, image_marks_of(config))
    return Twins.of(tokens) if against == "plain" else OwnPrompt(tokens)


def rows_to_run(course: Course, new: Rows, checkpoint: Checkpoint | None, decoder: Any) -> Rows:
    rows, mask = new, family_of(decoder.tvai_config).feature_mask
    if checkpoint is not None and course.first < course.past:
        rows = checkpoint.rows.cut(0, course.past - course.first).join(new, decoder.embed_tokens)
    if course.twins is not None:
        twins = rows.take((course.twins.tokens - course.first).clamp(min=0))
        rows = rows.join(twins, decoder.embed_tokens)
    # The decoder's image features are for the new tokens, and none are left for other rows.
    if rows is not new and mask in rows.inputs:
        before, after = course.past - course.first, course.history.tokens.length - course.first
        if rows.inputs[mask][:, :before].any():
            raise ValueError("this model needs a cached prefix that ends with text")
        if rows.inputs[mask][:, after:].any():
            raise ValueError("contrast on this model needs a prompt that ends with text")
    return rows


def plan_prefill(
    course: Course,
    decoder: Any,
    request: Request,
    anatomy: Anatomy,
    sequence: Sequence | None,
    device: torch.device,
) -> Prefill:
    """Make room in the sequence, and plan each group of layers."""
    tokens, twins, config = course.history.tokens, course.twins, decoder.tvai_config
    states: States = {}
    held = [tokens.indices[0]] * len(anatomy.windows)
    if sequence is not None:
        ahead = request.generating.budget if request.generating and course.ends_prompt else 0
        states = sequence.begin(tokens, course.first, twins.width if twins else 0, ahead)
        held = [store.held(tokens.length) for store in sequence.stores]
    blocks = family_of(config).blocks_of(config)
    views = [_View(course, *own, blocks) for own in zip(anatomy.windows, held, strict=True)]

    depth, settings = len(anatomy.groups), request.settings
    boosts = layer_boosts(settings, depth, device) if course.boosts else (Boost(),) * depth
    return Prefill(
        anatomy,
        sequence,
        Placed(to_device(tuple(view.route() for view in views), device), device),
        Placed(boosts, device),
        head_share(decoder) if settings.tables else (0, 1),
        settings.backend,
        _watching(observer_of(config), course, request, views),
        _stand_in(course, request, states, anatomy.reads_length, device),
        tuple(view.cached for view in views),
    )


def group_keys(
    tokens: Tokens, labels: Tensor | None, window: Window | None, blocks: Blocks | None
) -> Keys:
    """The tokens as the layers with this window see them."""
    if blocks is not None and blocks.sliding_only and window is None:
        tokens = tokens._replace(block=tokens.block & False)
    keys = tokens.keys(labels)
    return keys._replace(unbounded=tokens.block) if blocks and blocks.beat_window else keys


def in_columns(keys: Keys, held: Tensor) -> Keys:
    """Only the tokens that a store holds."""
    if len(held) == keys.real.shape[1]:
        return keys
    return Keys._make(None if field is None else field[:, held] for field in keys)


class _View:
    """One group's keys: the tokens that its store holds, and their twins."""

    def __init__(
        self, course: Course, window: Window | None, held: Tensor, blocks: Blocks | None
    ) -> None:
        history, self.course, self.window = course.history, course, window
        self.keys = in_columns(group_keys(history.tokens, history.labels, window, blocks), held)
        self.n_rows = history.tokens.length - course.first
        self.cached = len(held) - self.n_rows

    def route(self) -> Route:
        rows = torch.arange(self.course.row_tokens.shape[1], device="cpu")
        columns = self.cached + rows
        if (twins := self.course.twins) is not None:
            tokens, fork = columns[: self.n_rows], self.cached + self.n_rows - twins.width
            columns = torch.cat([spread(tokens, fork), fork + 1 + 2 * rows[: twins.width]])
        return Route(self.plan(rows.expand(len(self.keys.real), -1)), columns)

    def plan(self, rows: Tensor) -> Plan:
        """For any of the pass's rows, (B, n)."""
        course, keys = self.course, self.keys
        tokens = take(course.row_tokens, rows)
        boosted, sort, fork = take(course.boosted, tokens), not keys.is_sorted(), None
        if course.twins is not None:
            fork = Fork(self.cached + self.n_rows - course.twins.width, rows >= self.n_rows)
            boosted = boosted & fork.twins
            sort = sort or not keys.real[:, -1].all()  # the twins are those of the last slots
        bites = self.window is not None and self.window.size < course.history.tokens.length
        queries = (tokens - course.first + self.cached).clamp(min=0)
        window = self.window if bites else None
        return keys.plan(boosted, sort=sort, queries=queries, window=window, fork=fork)


def _stand_in(
    course: Course, request: Request, states: States, reads_length: bool, device: torch.device
) -> StandIn | None:
    if not (states or reads_length):
        return None
    tokens, row_tokens = course.history.tokens, course.row_tokens[0]
    if states and request.generating and course.ends_prompt and not tokens.real[:, -1].all():
        raise ValueError("recurrent layers read padding too, so generate needs it on the left")
    offsets = (row_tokens - torch.arange(len(row_tokens), device="cpu")).to(device)
    stand_in = functools.partial(StandIn, states, offsets, course.first_changed - course.first)
    if course.twins is not None:
        return stand_in(branches=2, forks=True)
    return stand_in(saved={} if course.boosts else None)


def _watching(
    observer: Observer | None, course: Course, request: Request, views: list[_View]
) -> Observer | None:
    if observer is None or not course.ends_prompt:
        return None
    tokens, labels, answers = course.history.tokens, course.history.labels, None
    if labels is None:
        raise ValueError("the lens needs to know the image tokens; pass image_mask")
    if request.settings.backend == "reference":
        raise ValueError('the lens needs the "triton" or the "torch" backend')
    if request.generating is not None:
        answers = course.last_rows[:, -1:]
    elif request.boost_from is not None:
        scored = (
            request.boost_from + tokens.indices[:, : tokens.length - int(request.boost_from.min())]
        )
        answers = (scored - course.first).masked_fill(scored >= tokens.length, -1)
    sight = Sight(tokens, labels, answers, lambda rows: tuple(v.plan(rows) for v in views))
    return observer if observer.begin(sight) else None

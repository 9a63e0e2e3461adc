"""A second branch with its own prompt. Entry b becomes 2b, the branch's, and 2b + 1, the user's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tvai_mca.hf.models.families import Family
from tvai_mca.hf.runtime.prefill import Course
from tvai_mca.hf.runtime.rows import Rows, pair
from tvai_mca.method.branch import OwnPrompt
from tvai_mca.method.tokens import Tokens


def paired_course(course: Course, branch: OwnPrompt) -> Course:
    """The branch's keys are in no segment, so no row of it feels the boost."""
    history, labels = course.history, course.history.labels
    history = dataclasses.replace(
        history,
        tokens=Tokens._make(map(pair, branch.tokens, history.tokens)),
        labels=None if labels is None else pair(0 * labels, labels),
    )
    boosted = pair(course.boosted & False, course.boosted)
    return dataclasses.replace(course, history=history, boosted=boosted)


def paired_inputs(
    rows: Rows,
    keywords: dict[str, Any],
    branch: OwnPrompt,
    noisy: Mapping[str, Any] | None,
    family: Family,
) -> Rows:
    """Add the branch's rows, and put any image features of its own among the `keywords`."""
    own, mask = rows, family.feature_mask
    if branch.sources is not None:
        inputs, ids = rows.take(branch.sources)
        if mask in inputs:
            inputs[mask] = torch.zeros_like(inputs[mask])
        own = Rows(inputs, branch.tokens.positions().to(ids).expand_as(ids))
    elif noisy is not None:
        own = Rows.pop(dict(noisy), family.per_token, rows.position_ids)
        if mask in rows.inputs and keywords.get(name := family.features) is not None:
            marked = rows.inputs[mask]  # (B, L), or repeated along the width
            counts = marked.reshape(*marked.shape[:2], -1)[..., 0].sum(dim=1).tolist()
            keywords[name] = _paired_features(noisy[name], keywords[name], counts)
    return own.pair(rows)


def _paired_features(even: Any, odd: Any, counts: list[int]) -> Any:
    """Features lie end to end, with `counts` of them for each entry."""
    if isinstance(odd, Tensor):
        both = zip(even.split(counts), odd.split(counts), strict=True)
        return torch.cat([own for two in both for own in two])
    if isinstance(odd, dict):
        return {layer: _paired_features(even[layer], x, counts) for layer, x in odd.items()}
    return [_paired_features(*two, counts) for two in zip(even, odd, strict=True)]

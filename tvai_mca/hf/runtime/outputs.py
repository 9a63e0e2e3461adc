"""From the rows that the decoder ran to those that its caller asked for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tvai_mca.hf.compat import CACHE
from tvai_mca.hf.runtime.prefill import Course
from tvai_mca.hf.runtime.rows import take


def new_rows(states: Tensor, course: Course) -> Tensor:
    """From (B, rows, width), the new tokens' states; in contrast, those of the boosted branch."""
    n_rows = course.history.tokens.length - course.first
    if course.twins is None:
        return states[1::2] if course.branch else states[:, course.past - course.first :]
    index = torch.arange(course.row_tokens.shape[1], device="cpu").repeat(len(states), 1)
    twinned = course.twins.tokens - course.first
    index = index.scatter(1, twinned.where(twinned >= 0, n_rows), index[:, n_rows:])
    return take(states, index[:, course.past - course.first : n_rows])


def by_branch(states: Tensor) -> Tensor:
    """From a row for each of 2B paired entries to (B, 2, width), as a token and its twin have."""
    return states.reshape(-1, 2, states.shape[2])


def replaced(output: Any, cache: Any, hidden: Tensor, pick: Callable[[Tensor], Tensor]) -> Any:
    """The decoder's output with this cache and last state, and `pick` of any earlier states."""
    fields = dict(output) | {CACHE: cache, "last_hidden_state": hidden}
    if output.hidden_states is not None:
        fields["hidden_states"] = tuple(x if x is None else pick(x) for x in output.hidden_states)
    return type(output)(**fields)

"""Everything that a batch of sequences keeps from one forward pass to the next."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from tvai_mca.hf.models.anatomy import Anatomy
from tvai_mca.hf.runtime import recurrent
from tvai_mca.hf.runtime.history import History
from tvai_mca.hf.runtime.recurrent import States
from tvai_mca.hf.runtime.rows import Rows, pair
from tvai_mca.hf.runtime.store import Store
from tvai_mca.method.tokens import Tokens

if TYPE_CHECKING:
    from tvai_mca.hf.runtime.loop import Loop


class Checkpoint(NamedTuple):
    """Where the stored keys begin to feel the boost.

    Only a prompt's last token is boosted. So if the prompt goes on, as in a second turn, the tokens
    from `token` on are run again, from their `rows` and the recurrent `states` before them.
    """

    token: int
    rows: Rows
    states: States

    def extended(self, length: int, rows: Rows, embed: Callable[[Tensor], Tensor]) -> "Checkpoint":
        """With the rows of the tokens that were generated after the first `length`."""
        return self._replace(rows=self.rows.cut(0, length - self.token).join(rows, embed))


class Sequence:
    """`length` counts the stored tokens.

    states: the recurrent layers' after `length` tokens; None if they cannot be taken back there.
    torn: whether a pass was interrupted as it ran tokens again.
    prompt_length: set while `generate` decodes.
    paired: whether it then has an entry of a second branch before each of the user's.
    loop: set while the user's own loop decodes.
    """

    def __init__(self, anatomy: Anatomy, static_length: int = 0) -> None:
        self.anatomy, self.static_length = anatomy, static_length
        self.stores = tuple(Store(window, static_length) for window in anatomy.windows)
        self.reset()

    def reset(self) -> None:
        self.length, self.torn = 0, False
        self.history: History | None = None
        self.checkpoint: Checkpoint | None = None
        self.states: States | None = {i: recurrent.new_state() for i in self.anatomy.recurrent}
        self.prompt_length: int | None = None
        self.paired = False
        self.loop: Loop | None = None
        for store in self.stores:
            store.clear()

    @property
    def branches(self) -> int:
        return 1 if self.stores[0].fork is None else 2

    def begin(self, tokens: Tokens, first: int, twins: int, ahead: int) -> States:
        """Make room for a pass over `tokens` from `first` on, and return the states to run it on.

        The second branch will add `twins` rows, and `ahead` tokens may be generated.
        """
        states, self.loop = self.states, None
        if first < self.length and self.checkpoint is not None:
            states = self.checkpoint.states
        if states is None:
            raise ValueError("recurrent layers cannot go on from a cropped or interrupted answer")
        known = self.history.tokens.resize(first) if states and self.history else None
        if known is not None and (known.real & ~tokens.real[:, :first]).any():
            raise ValueError(
                "attention_mask hides tokens that the cache's recurrent layers have read, such as "
                "the padding after a finished answer; run the conversation again without the cache"
            )
        self.torn = first < self.length
        for store in self.stores:
            if not self.length:
                store.expect(len(tokens.ids))
            store.rewind(first)
            if store.since and store.since > _first_seen(store, tokens, first):
                raise ValueError(
                    "this call needs tokens that the cache's sliding window has left, as it does "
                    "after a crop, or if a new mask hides cached tokens under MCA"
                )
            if not torch.is_inference_mode_enabled():
                store.thaw()
            extra = max(store.share(tokens.length, ahead), twins)
            if first and store.room(tokens.length) < extra:  # it grows, and may well do so again
                extra = max(extra, store.slack(first))
            twinned = min(ahead, max(store.capacity, extra) if store.static else extra)
            store.reserve(first, tokens.length - first + extra, twins and twins + twinned)
        return recurrent.select(states)

    def commit(
        self, history: History, checkpoint: Checkpoint | None, states: States, twins: int
    ) -> None:
        """Take in the pass that `begin` made room for."""
        self.length, self.torn = history.tokens.length, False
        self.history, self.checkpoint, self.states = history, checkpoint, states
        for store in self.stores:
            if twins:
                store.fork = self.length - twins
            self._forget(store)

    def make_room(self, ahead: int) -> int:
        """Get ready to decode up to `ahead` tokens, and return how many fit."""
        for store in self.stores:
            if store.room(self.length) < 1:
                self._forget(store)
                extra = store.share(self.length, ahead)
                twins = 0 if store.fork is None else self.length - store.fork + extra
                store.reserve(self.length, extra, twins)
        return min(store.room(self.length) for store in self.stores)

    def end_decoding(self) -> None:
        """Drop the second branch. Twins leave the plain model behind, and pairs the boosted."""
        if self.branches == 2 and self.states:
            self.states = recurrent.select(self.states, slice(0, None, 2))
        self.prompt_length = None
        for store in self.stores:
            store.drop_twins(self.length)
        if self.paired and self.history is not None:
            self.paired = False
            self.select(torch.arange(1, len(self.history.tokens.ids), 2, device="cpu"))

    def crop(self, length: int) -> None:
        if length <= 0:
            self.reset()
        elif length < self.length:
            self.length, self.states = length, None if self.anatomy.recurrent else {}
            self.loop = None
            if (old := self.checkpoint) is not None and length <= old.token:
                self.states = old.states if length == old.token else self.states
                self.checkpoint, self.torn = None, False

    def select(self, entries: Tensor) -> None:
        """Keep these batch entries. The beams of `generate` differ only in what they generated."""
        self.loop = None
        if self.paired:
            entries = _both(entries)
        if self.states:
            own = _both(entries) if self.branches == 2 else entries
            self.states = recurrent.select(self.states, own)
        if self.prompt_length is not None:
            for store in self.stores:
                store.reorder(entries, self.prompt_length, self.length)
            return
        for store in self.stores:
            store.select(entries)
        self.history = None if self.history is None else self.history.select(entries.cpu())
        if (old := self.checkpoint) is not None:
            rows = old.rows.map(lambda x: x[entries.to(x.device)])
            self.checkpoint = Checkpoint(old.token, rows, recurrent.select(old.states, entries))

    def _forget(self, store: Store) -> None:
        """Drop the tokens that a window has left, if they are enough to be worth the copy."""
        if store.window is None or self.history is None or self.length <= store.window.size:
            return
        tokens = self.history.tokens.resize(self.length)
        # From the last token's view, so that `generate` can take a step back.
        since, older = max(store.since, _first_seen(store, tokens, self.length - 1)), store.older
        if self.checkpoint is None:
            older = range(0)
        elif self.checkpoint.token >= store.since:
            older = range(_first_seen(store, tokens, self.checkpoint.token), self.checkpoint.token)
            older = range(max(older.start, store.since), older.stop)
            if older.stop >= since:
                since, older = min(since, older.start), range(0)
        if store.index(since) - len(older) >= store.slack(self.length):
            store.drop(older, since, self.length)


def _both(entries: Tensor) -> Tensor:
    return pair(2 * entries, 2 * entries + 1)


def _first_seen(store: Store, tokens: Tokens, first: int) -> int:
    """The first token in the window of any token from `first` on, later ones included."""
    assert store.window is not None
    tokens = tokens.resize(tokens.length + 1)
    keys, reach = tokens.keys(), store.window.size - 1
    assert keys.places is not None
    earliest = (keys.places - reach).minimum(keys.levels).masked_fill(~keys.real, keys.places.max())
    seen = (keys.real & (keys.places >= earliest[:, first:].amin(dim=1, keepdim=True))).any(dim=0)
    return max(0, min(int(seen.int().argmax()), first - reach))

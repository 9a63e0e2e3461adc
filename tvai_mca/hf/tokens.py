"""What is known of each token in a batch, and the plans that follow. All on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from tvai_mca.plan import Keys, Plan, Window

# Segment labels. The first token has no gain; it has a label so that its weight can be measured.
TEXT, IMAGE, SINK = 1, 2, 3
UNKNOWN_ID = -1


class Tokens(NamedTuple):
    """Each field is (B, L), and describes its token without regard to earlier ones.

    ids: token ids, or UNKNOWN_ID.
    real: False for padding.
    image: True for image and video tokens.
    block: True for tokens that see the whole of their run.
    advance, offset: a token's position is the sum of the advances before it, plus its offset.
        Text advances by 1. Under MCA a grid's last token advances by its number of levels.
    """

    ids: Tensor
    real: Tensor
    image: Tensor
    block: Tensor
    advance: Tensor
    offset: Tensor

    @classmethod
    def text(cls, batch: int, length: int) -> "Tokens":
        zeros = torch.zeros(batch, length, dtype=torch.long, device="cpu")
        return cls(zeros + UNKNOWN_ID, zeros == 0, zeros > 0, zeros > 0, zeros + 1, zeros)

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    def join(self, later: "Tokens") -> "Tokens":
        return Tokens._make(torch.cat(pair, dim=1) for pair in zip(self, later, strict=True))

    def resize(self, length: int) -> "Tokens":
        """Cut, or extend with text."""
        if length > self.length:
            return self.join(Tokens.text(len(self.ids), length - self.length))
        return Tokens._make(field[:, :length] for field in self)

    def select(self, rows: Tensor) -> "Tokens":
        return Tokens._make(field[rows] for field in self)

    def in_raster_order(self) -> "Tokens":
        plain = Tokens.text(*self.ids.shape)
        return self._replace(advance=plain.advance, offset=plain.offset)

    def positions(self) -> Tensor:
        """Padding takes the position before the next token's."""
        advance = self.advance * self.real
        return advance.cumsum(dim=1) - advance + torch.where(self.real, self.offset, -1)

    def levels(self) -> Tensor:
        """Token i sees token j iff levels[j] <= levels[i]."""
        positions = self.positions()
        follows = torch.zeros_like(self.block)
        follows[:, 1:] = self.block[:, 1:] & self.block[:, :-1]
        return torch.where(follows, positions.masked_fill(follows, -1).cummax(dim=1)[0], positions)

    def last_real(self) -> Tensor:
        """(B, 1): each row's last real token."""
        index = torch.arange(self.length, device="cpu")
        return (index * self.real).amax(dim=1, keepdim=True)

    def touched_by_boost(self) -> Tensor:
        """(B, m): the last m slots' tokens, which take in every token that sees the last real one.

        Usually that is the last real token alone. Only their keys and values depend on the boost.
        """
        levels = self.levels()
        sees_last = self.real & (levels >= levels.gather(1, self.last_real()))
        return Keys(levels, self.real).slot_order()[:, -max(1, int(sees_last.sum(dim=1).max())) :]

    def labels(self, instruction_start: Tensor) -> Tensor:
        """Each prompt token's segment. `instruction_start` is (B, 1), and counts real tokens."""
        count = self.real.cumsum(dim=1) - 1
        labels = torch.where(self.image, IMAGE, (count >= instruction_start) * TEXT)
        return labels.masked_fill(count == 0, SINK) * self.real

    def plans(
        self,
        queries: Tensor,
        boosted: Tensor,
        labels: Tensor | None,
        window: int | None,
        blocks_ignore_window: bool = False,
    ) -> tuple[Plan, Plan | None]:
        """Plans for the tokens at `queries`, (B, Lq): without a window, and with it if it bites."""
        levels = self.levels()
        if labels is not None:  # generated tokens have none
            labels = torch.nn.functional.pad(labels, (0, self.length - labels.shape[1]))
        unbounded = self.block if blocks_ignore_window else None
        keys = Keys(levels, self.real, labels, self.positions(), unbounded=unbounded)
        options = {"sort": not keys.is_sorted(), "queries": queries}
        full = keys.plan(boosted, **options)
        if window is None or window >= self.length:
            return full, None
        return full, keys.plan(boosted, **options, window=Window(window))

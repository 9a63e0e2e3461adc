"""What is known of each token in a batch: its segment, its position and whom it sees."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tvai_mca.plan import Keys

# Segment labels, in the order of a table's columns. 0 is no segment.
TEXT, IMAGE, SINK = 1, 2, 3
UNKNOWN_ID = -1


class Tokens(NamedTuple):
    """Each field is (B, L) on the host, and describes its token without regard to earlier ones.

    ids: token ids, or UNKNOWN_ID.
    real: False for padding.
    image: True for image and video tokens.
    block: True for tokens that see the whole of their run, which padding need not break.
    opens: True where a row that holds several samples begins another.
    advance, offset: a token's place is the sum of the advances before it, plus its offset.
        Text advances by 1. Under MCA a grid's last token advances by its number of levels.
    """

    ids: Tensor
    real: Tensor
    image: Tensor
    block: Tensor
    opens: Tensor
    advance: Tensor
    offset: Tensor

    @classmethod
    def text(cls, batch: int, length: int) -> "Tokens":
        zeros = torch.zeros(batch, length, dtype=torch.long, device="cpu")
        no = zeros > 0
        return cls(zeros + UNKNOWN_ID, ~no, no, no, no, zeros + 1, zeros)

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    @property
    def indices(self) -> Tensor:
        """(B, L): each token's index in its row."""
        return torch.arange(self.length, device="cpu").expand_as(self.ids)

    @property
    def packed(self) -> bool:
        return bool(self.opens.any())

    def join(self, later: "Tokens") -> "Tokens":
        return Tokens._make(torch.cat(pair, dim=1) for pair in zip(self, later, strict=True))

    def resize(self, length: int) -> "Tokens":
        """Cut, or extend with text."""
        if length > self.length:
            return self.join(Tokens.text(len(self.ids), length - self.length))
        return Tokens._make(field[:, :length] for field in self)

    def select(self, entries: Tensor) -> "Tokens":
        return Tokens._make(field[entries] for field in self)

    def by_sample(self, function: Callable[["Tokens"], Tensor]) -> Tensor:
        """Apply a function that gives a value for each token, with each sample in its own row."""
        if not self.packed:
            return function(self)
        starts = self.opens | (self.indices == 0)
        sample = starts.flatten().cumsum(dim=0).view_as(starts) - 1
        column = self.indices - (self.indices * starts).cummax(dim=1).values
        blank = Tokens.text(int(starts.sum()), int(column.max()) + 1)
        pairs = zip(
            blank._replace(real=blank.opens), self._replace(opens=starts & False), strict=True
        )
        apart = Tokens._make(empty.index_put((sample, column), own) for empty, own in pairs)
        return function(apart)[sample, column]

    def with_gaps(self) -> "Tokens":
        """In raster order, with places for the padding between real tokens, which windows count."""
        latest = self.indices.masked_fill(~self.real, -1).cummax(dim=1).values
        previous = torch.nn.functional.pad(latest, (1, -1), value=-1)
        gap = (self.indices - previous - 1) * (self.real & (previous >= 0))
        return self._replace(advance=1 + gap, offset=gap)

    def places(self) -> Tensor:
        """Positions that run on through a row's samples. Padding is just before the next token."""
        advance = self.advance * self.real
        return advance.cumsum(dim=1) - advance + torch.where(self.real, self.offset, -1)

    def positions(self) -> Tensor:
        """What RoPE gets under MCA."""
        return self.by_sample(Tokens.places).clamp(min=0)

    def keys(self, labels: Tensor | None = None) -> Keys:
        """`labels` cover the prompt; later tokens have none."""
        places, follows = self.places(), torch.zeros_like(self.block)
        follows[:, 1:] = self.block[:, 1:] & self.block[:, :-1] & ~self.opens[:, 1:]
        block_places = places.masked_fill(follows, -1).cummax(dim=1).values
        if labels is not None:
            labels = torch.nn.functional.pad(labels, (0, self.length - labels.shape[1]))
        origins = places - self.by_sample(Tokens.places) if self.packed else None
        return Keys(torch.where(follows, block_places, places), self.real, labels, places, origins)

    def last_real(self) -> Tensor:
        """(B, 1): each row's last real token."""
        return (self.indices * self.real).amax(dim=1, keepdim=True)

    def is_last(self) -> Tensor:
        """True for each sample's last real token."""
        return self.by_sample(lambda own: own.indices == own.last_real())

    def sees(self, marked: Tensor) -> Tensor:
        """True for real tokens that see a marked one, so that their keys depend on it."""
        levels = self.keys().levels
        lowest = levels.masked_fill(~marked, levels.max() + 1).amin(dim=1, keepdim=True)
        return self.real & (levels >= lowest)

    def labels(self, instruction_start: Callable[["Tokens"], Tensor]) -> Tensor:
        """Each token's segment, if all are prompt. The function gives (B, 1) counts of tokens."""

        def of_one(own: Tokens) -> Tensor:
            count = own.real.cumsum(dim=1) - 1
            labels = torch.where(own.image, IMAGE, (count >= instruction_start(own)) * TEXT)
            return labels.masked_fill(count == 0, SINK) * own.real

        return self.by_sample(of_one)

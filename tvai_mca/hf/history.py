"""The record of a sequence that its cache carries from one call to the next."""

import dataclasses
from typing import Any

from torch import Tensor

from tvai_mca.hf.families import TEXT_ONLY, family_of
from tvai_mca.hf.reader import Source, instruction_start, read_tokens, with_ids
from tvai_mca.hf.rows import Rows
from tvai_mca.hf.settings import Settings
from tvai_mca.hf.tokens import Tokens


@dataclasses.dataclass(frozen=True)
class History:
    """The cache may hold fewer tokens, if it was cropped, or more, which were generated.

    active: False for a language model that was given no `image_mask`.
    labels: the prompt's segments; None if nothing needs them.
    boosted_rows: the decoder's inputs for the tokens from `boosted_from` on, whose cached keys felt
        the boost. If the prompt goes on, they are run again without it.
    """

    tokens: Tokens
    active: bool
    scheme: str
    labels: Tensor | None
    boosted_from: int = 0
    boosted_rows: Rows | None = None

    def select(self, entries: Tensor) -> "History":
        labels, rows = self.labels, self.boosted_rows
        return dataclasses.replace(
            self,
            tokens=self.tokens.select(entries.cpu()),
            labels=None if labels is None else labels[entries.cpu()],
            boosted_rows=None if rows is None else rows.select(entries),
        )

    def boosted_before(self, stop: int) -> Rows | None:
        if self.boosted_rows is None or stop <= self.boosted_from:
            return None
        return self.boosted_rows.cut(0, stop - self.boosted_from)


def continue_history(
    before: History | None,
    source: Source,
    config: Any,
    settings: Settings,
    new: range,
    batch: int,
    *,
    labelled: bool,
    generated: bool,
) -> History:
    """Take in the tokens `new`. Unless they are `generated`, everything so far becomes prompt."""
    active = (
        family_of(config) is not TEXT_ONLY
        or source.inputs.get("image_mask") is not None
        or (before is not None and before.active)
    )
    scheme = settings.positions if active else "raster"
    labelled = labelled and active
    if (labelled or scheme != "raster") and not generated:
        source = with_ids(source, config, settings)

    def read(start: int) -> Tokens:
        return read_tokens(source, config, scheme, start, new.stop, batch)

    if before is not None and (before.scheme == scheme or not before.active):
        tokens = before.tokens.resize(new.start).join(read(new.start))
    elif new.start and (scheme != "raster" or before is not None):
        raise ValueError(f"the cache was not filled with this model's {scheme} positions")
    elif not labelled:
        tokens = Tokens.text(batch, new.start).join(read(new.start))
    elif new.start == 0 or any(source.covers(n, new.stop) for n in ("input_ids", "image_mask")):
        tokens = read(0)
    else:
        raise ValueError(
            "the cache was filled by another attention, so tvai_triton cannot find the images in "
            "it. Fill it with this model, or give generate the whole sequence."
        )
    if new.start and source.covers("attention_mask", new.stop):
        mask = source.per_token("attention_mask", 0, new.stop, batch)
        tokens = tokens if mask is None else tokens._replace(real=mask.bool())

    if new.start and source.covers("image_mask", new.stop):
        marked = source.per_token("image_mask", 0, new.stop, batch)
        image = tokens.image if marked is None else marked.bool() & tokens.real
        if scheme != "raster" and not image.equal(tokens.image):
            raise ValueError("image_mask has changed for cached tokens, which have their positions")
        tokens = tokens._replace(image=image)

    labels = None
    if labelled and generated and before is not None and before.labels is not None:
        labels = before.labels[:, : new.start]
    elif labelled:
        labels = tokens.labels(instruction_start(tokens, config, settings))
    return History(tokens, active, scheme, labels)

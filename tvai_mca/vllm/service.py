"""What a server does for a request. Its front end, scheduler and workers each read it the same way.

This module and `batch` do not import vLLM.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tvai_mca.hf.config import size_of
from tvai_mca.hf.models.families import family_of
from tvai_mca.method.boosts import is_boosting
from tvai_mca.method.grids import with_grids
from tvai_mca.method.instruction import Template
from tvai_mca.method.presets import PRESETS, changed
from tvai_mca.method.settings import FIELDS, Settings, from_json
from tvai_mca.method.tokens import Tokens
from tvai_mca.plan import MAX_KEYS
from tvai_mca.vllm import KEY

PREFIX = "tvai_"
_STRENGTHS = ("alpha", "beta", "gamma")
_PER_REQUEST = ("preset", *_STRENGTHS, "cutoff", "text_layers", "image_layers", "instruction_start")
# Far past any useful strength, and far below one that would overflow and give the sampler a NaN.
_STRONGEST = 100


@dataclasses.dataclass(frozen=True)
class Prompt:
    """A request's prompt, which is one row of `tokens`.

    steered: whether the keys from its last token on differ from the stock model's.
    """

    settings: Settings
    tokens: Tokens
    steered: bool

    @property
    def fork(self) -> int:
        """The first token that has a twin. Without contrast, it is one that never comes."""
        return MAX_KEYS if self.settings.gamma == 1 else self.tokens.length - 1

    @functools.cached_property
    def cuts(self) -> np.ndarray:
        """Where a chunk may end: not inside a grid or a block, whose tokens see later ones."""
        block, joined = self.tokens.block[0].numpy(), self.tokens.advance[0].numpy() == 0
        joined[:-1] |= block[:-1] & block[1:]
        return np.flatnonzero(np.append(True, ~joined))

    def last_cut(self, end: int) -> int:
        if end >= self.tokens.length:
            return end
        return int(self.cuts[self.cuts.searchsorted(end, side="right") - 1])


class Service:
    """A model, given by its transformers config, with its default settings."""

    def __init__(self, config: Any, settings: Settings, template: Template) -> None:
        self.config, self.settings, self.template = config, _servable(settings), template
        self.size = size_of(config)
        self._changed = functools.lru_cache(256)(self._change)

    def to_json(self) -> dict[str, Any]:
        return {"settings": self.settings.to_json(), "template": list(self.template)}

    @classmethod
    def of(cls, vllm_config: Any) -> "Service":
        """As `startup` left it in the config that vLLM hands to each of its processes."""
        stored = vllm_config.additional_config[KEY]
        settings = Settings(**from_json(stored["settings"], KEY))
        return cls(vllm_config.model_config.hf_config, settings, Template(*stored["template"]))

    def steers(self, settings: Settings) -> bool:
        return settings.gamma != 1 or is_boosting(settings, self.size.depth)

    def settings_for(self, extra_args: Mapping[str, Any] | None) -> Settings:
        ours = (pair for pair in checked(extra_args).items() if _is_ours(pair[0]))
        return self._changed(frozenset((name.removeprefix(PREFIX), x) for name, x in ours))

    def read(self, request: Any, settings: Settings | None = None) -> Prompt:
        """For a request that the front end has admitted, as the scheduler or a worker gets it."""
        settings = settings or self.settings_for(request.sampling_params.extra_args)
        places = (feature.mm_position for feature in request.mm_features)
        return self.prompt(request.prompt_token_ids, places, settings)

    def prompt(self, ids: Sequence[int], places: Iterable[Any], settings: Settings) -> Prompt:
        """`places` are vLLM's ranges of image tokens. Raises ValueError if it cannot be served."""
        tokens, steered = self._tokens(ids, places), self.steers(settings)
        if steered and tokens.image[0, -1]:
            raise ValueError("TVAI needs a prompt that ends with text, and this one has an image")
        return Prompt(settings, tokens, steered)

    def labels(self, prompt: Prompt) -> torch.Tensor:
        start = prompt.settings.instruction_start
        return prompt.tokens.labels(
            self.template.instruction_start if start is None else lambda _: torch.tensor(start)
        )

    def _change(self, changes: frozenset[tuple[str, Any]]) -> Settings:
        """Positions and the backend are the server's, whatever a preset says."""
        fixed = {"positions": self.settings.positions, "backend": self.settings.backend}
        return _servable(changed(self.settings, self.size, **dict(changes), **fixed))

    def _tokens(self, ids: Sequence[int], places: Iterable[Any]) -> Tokens:
        tokens, family = Tokens.text(1, len(ids)), family_of(self.config)
        image = torch.zeros_like(tokens.real)
        for place in places:
            embeds = True if place.is_embed is None else place.is_embed
            image[0, place.offset : place.offset + place.length] = embeds
        tokens = tokens._replace(ids=torch.from_numpy(np.array([ids], np.int64)), image=image)
        if not self.settings.mca:  # whose mask replaces the family's own
            return tokens._replace(block=image) if family.blocks_of(self.config) else tokens
        assert not isinstance(family.grids, str)  # refused with the settings
        grids = functools.partial(family.grids, SimpleNamespace(config=self.config))
        return with_grids(
            tokens, image & False, lambda runs: grids(runs, {}), self.settings.positions
        )


def _servable(settings: Settings) -> Settings:
    if settings.gamma != 1 and settings.against != "plain":
        raise ValueError(
            "in vLLM, tvai_mca contrasts only against the plain model, and so has no PAI or VCD"
        )
    return settings


def checked(extra_args: Mapping[str, Any] | None) -> dict[str, Any]:
    """A request's arguments, with ours as plain numbers, texts and tuples."""
    return {k: _read(k, x) if _is_ours(k) else x for k, x in (extra_args or {}).items()}


def _is_ours(argument: object) -> bool:
    return str(argument).startswith(PREFIX)


def _read(argument: str, value: Any) -> Any:
    name = argument.removeprefix(PREFIX)
    if name not in _PER_REQUEST:
        known = ", ".join(PREFIX + own for own in _PER_REQUEST)
        raise ValueError(f"a request cannot set {argument}, only {known}")
    if name == "preset":
        if not isinstance(value, str) or value not in PRESETS:  # so never the name of a file
            raise ValueError(f"{argument} must be one of {', '.join(PRESETS)}; got {value!r}")
        return str(value)
    try:
        if isinstance(value, str) and name.endswith("layers"):
            value = FIELDS[name].metadata["parse"](value)
        value = FIELDS[name].metadata["check"](value)
    except ValueError as error:
        raise ValueError(f"{argument} {error}") from None
    limit = _STRONGEST if name in _STRENGTHS else MAX_KEYS
    if abs(max(value, default=0) if isinstance(value, tuple) else value) > limit:
        raise ValueError(f"{argument} must be at most {limit} in size; got {value}")
    return value

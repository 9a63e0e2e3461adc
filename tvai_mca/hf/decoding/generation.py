"""One call of `generate`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tvai_mca.hf.config import NAME
from tvai_mca.hf.decoding import graphs
from tvai_mca.hf.decoding.replay import Replay
from tvai_mca.hf.models.decoders import restart_length
from tvai_mca.hf.models.families import family_of
from tvai_mca.hf.runtime.passes import Decode
from tvai_mca.hf.runtime.probe import decoder_inputs
from tvai_mca.hf.runtime.request import Request
from tvai_mca.hf.runtime.rows import Rows
from tvai_mca.method.branch import Contrast

Keywords = dict[str, Any]


class Generation:
    """It is passed along in `generate`'s keywords, so that calls share nothing.

    replay: from the first step on, what runs the steps; None if the model is simply called.
    """

    def __init__(self, model: Any, decoder: Any, request: Request, may_capture: bool) -> None:
        self.decoder, self.request, self._restart = decoder, request, restart_length(model)
        self.contrast = Contrast(request.settings.gamma, request.settings.cutoff)
        self.replay: Replay | None = None
        self._model, self._may_capture = model, may_capture and graphs.may_capture(decoder.device)
        self._prepared: tuple[Keywords, Keywords] | None = None  # given, and made of them
        self._ids: Tensor | None = None  # as the latest step got them

    def prepared(
        self,
        stock: Callable[..., Keywords],
        model: Any,
        input_ids: Tensor,
        /,
        *args: Any,
        **given: Any,
    ) -> Keywords:
        """The keywords that `stock` makes for a step. transformers' own change only the token."""
        if self._prepared is not None:
            old, inputs = self._prepared
            if old.keys() == given.keys() and all(x is old[name] for name, x in given.items()):
                ids = input_ids[:, -1:].to(inputs["input_ids"].device)
                return inputs | {"input_ids": ids}
        inputs = stock(model, input_ids, *args, **given)
        if stock.__module__.startswith("transformers."):
            self._prepared = given, inputs
        return inputs

    def next_step(self, input_ids: Tensor) -> tuple[Decode, Tensor]:
        """The step for the last of `input_ids`, and its position ids."""
        if input_ids.shape[1] == self._restart:
            raise ValueError(
                f"this model changes its RoPE at {self._restart} tokens and reads everything "
                f"again, which {NAME} cannot do within one call of generate; lower max_new_tokens"
            )
        assert self.request.handover is not None
        sequence, steps, _ = self.request.handover
        step = steps.next(sequence)
        sequence.length += 1
        if self._ids is None:
            self._given = input_ids.shape[1] - 1  # none, for a prompt of embeddings
            if self._may_capture and not sequence.static_length:  # or transformers compiles it
                self.replay = Replay(self._model, steps)
        self._ids = input_ids
        return step

    def finish(self, output: Any, keeps_cache: bool) -> None:
        """Leave the sequence ready for another turn. Without an `output` it was interrupted."""
        if self.replay is not None:
            self.replay.close()
        if self.request.handover is None:
            return
        sequence, steps, observer = self.request.handover
        position = steps.position[..., 1::2, :] if sequence.paired else steps.position
        sequence.end_decoding()
        if self._ids is None:
            return
        if output is None:  # the last step may not have been stored
            sequence.crop(sequence.length - 1)
        elif observer is not None:
            # Where `generate` checks late whether to stop, it takes a step too many and drops it.
            observer.end(getattr(output, "sequences", output).shape[1] - self._given)
        if keeps_cache and (old := sequence.checkpoint) is not None:
            ids = self._ids[:, self._given :].to(position.device)
            rows = self._rows(ids, position + torch.arange(ids.shape[1], device=ids.device))
            sequence.checkpoint = old.extended(steps.start, rows, self.decoder.embed_tokens)

    @torch.no_grad()
    def _rows(self, ids: Tensor, position_ids: Tensor) -> Rows:
        """What the model gave its decoder for these tokens."""
        inputs = decoder_inputs(self.request.model, input_ids=ids, position_ids=position_ids)
        return Rows.pop(inputs, family_of(self.decoder.tvai_config).per_token, position_ids)

"""One call of `generate`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tvai_mca.hf.config import NAME
from tvai_mca.hf.decoding.schedule import decode_steps
from tvai_mca.hf.models.decoders import restart_length
from tvai_mca.hf.models.families import family_of
from tvai_mca.hf.runtime.decoder import decoder_inputs
from tvai_mca.hf.runtime.passes import Decode
from tvai_mca.hf.runtime.request import Request
from tvai_mca.hf.runtime.rows import Rows
from tvai_mca.method.branch import Contrast


class Generation:
    """It is passed along in `generate`'s keywords, so that calls share nothing."""

    def __init__(self, model: Any, decoder: Any, request: Request) -> None:
        self.decoder, self.request, self._restart = decoder, request, restart_length(model)
        self.contrast = Contrast(request.settings.gamma, request.settings.cutoff)
        self._steps: Iterator[tuple[Decode, Tensor]] | None = None
        self._ids: Tensor | None = None  # as the latest step got them

    def next_step(self, input_ids: Tensor) -> tuple[Decode, Tensor]:
        """The step for the last of `input_ids`, and its position ids."""
        if input_ids.shape[1] == self._restart:
            raise ValueError(
                f"this model changes its RoPE at {self._restart} tokens and reads everything "
                f"again, which {NAME} cannot do within one call of generate; lower max_new_tokens"
            )
        if self._steps is None:
            handover, generating = self.request.handover, self.request.generating
            assert handover is not None
            assert generating is not None
            config = self.decoder.tvai_config
            self._steps = decode_steps(
                handover, generating.budget, family_of(config).blocks_of(config)
            )
            self._given = input_ids.shape[1] - 1  # none, for a prompt of embeddings
        step = next(self._steps)
        self._ids = input_ids
        return step

    def finish(self, output: Any, keeps_cache: bool) -> None:
        """Leave the sequence ready for another turn. Without an `output` it was interrupted."""
        if self.request.handover is None:
            return
        prefill, position = self.request.handover
        sequence = prefill.sequence
        assert sequence is not None
        position = position[..., 1::2, :] if sequence.paired else position
        sequence.end_decoding()
        if self._ids is None:
            return
        if output is None:  # the last step may not have been stored
            sequence.crop(sequence.length - 1)
        elif prefill.observer is not None:
            # Where `generate` checks late whether to stop, it takes a step too many and drops it.
            prefill.observer.end(getattr(output, "sequences", output).shape[1] - self._given)
        if keeps_cache and (old := sequence.checkpoint) is not None:
            ids = self._ids[:, self._given :].to(position.device)
            generated = self._rows(ids, position + torch.arange(ids.shape[1], device=ids.device))
            sequence.checkpoint = old._replace(
                rows=old.rows.join(generated, self.decoder.embed_tokens)
            )

    @torch.no_grad()
    def _rows(self, ids: Tensor, position_ids: Tensor) -> Rows:
        """What the model gave its decoder for these tokens."""
        inputs = decoder_inputs(self.request.model, input_ids=ids, position_ids=position_ids)
        return Rows.pop(inputs, family_of(self.decoder.tvai_config).per_token, position_ids)

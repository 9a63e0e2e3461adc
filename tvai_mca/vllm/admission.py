"""The checks in vLLM's front end. What they refuse gets HTTP 400, and never reaches the engine.

Every request passes `_process`. Over HTTP that is too late for a stream, which has had its status
by then, so each check also runs as soon as it can: the arguments before the pictures are read, and
the prompt once it has its tokens.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.entrypoints.generate.base.serving import GenerateBaseServing
from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.input_processor import InputProcessor

from tvai_mca.hf.install.wrap import Stock, wrap
from tvai_mca.plan import unspread
from tvai_mca.vllm import KEY
from tvai_mca.vllm.service import Prompt, Service, checked

_STEP_LIMITS = (
    "max_num_batched_tokens",
    "max_num_scheduled_tokens",
    "long_prefill_token_threshold",
)


@functools.cache
def install() -> None:
    wrap(InputProcessor, "__init__", _set_up)
    wrap(InputProcessor, "process_inputs", _process)
    wrap(GenerateBaseServing, "_check_model", _received)
    wrap(GenerateBaseServing, "_log_inputs", _rendered)
    wrap(BeamSearchOfflineMixin, "beam_search", _beam_search)


class Gate:
    def __init__(self, processor: Any) -> None:
        self._config, self._renderer = processor.vllm_config, processor.renderer
        self._service = Service.of(self._config)
        self._default_limit = self._config.model_config.get_diff_sampling_param().get("max_tokens")

    def check_arguments(self, extra_args: Any, beam_search: bool) -> None:
        with self._refusing(()):
            settings = self._service.settings_for(extra_args)
            if beam_search and any(map(self._service.steers, (settings, self._service.settings))):
                raise ValueError(
                    "vLLM's beam search sends each answer back as a prompt, which TVAI would "
                    "boost wrongly"
                )

    def admit(
        self, ids: Sequence[int], places: Iterable[Any], hashes: Sequence[str], params: Any
    ) -> None:
        """Raise, or leave `params` as the engine must get them."""
        with self._refusing(hashes):
            params.extra_args = checked(params.extra_args)  # only plain values travel unchanged
            settings = self._service.settings_for(params.extra_args)
            prompt = self._service.prompt(ids, places, settings)
            self._check_images(prompt)
            self._fit(prompt, params)

    def _check_images(self, prompt: Prompt) -> None:
        options, whole = self._config.scheduler_config, np.diff(prompt.cuts).max()
        for name in _STEP_LIMITS:
            if 0 < (getattr(options, name) or 0) < whole:
                raise ValueError(
                    f"an image's {whole} tokens see each other, so they must run in one step, and "
                    f"this server's {name} is {getattr(options, name)}"
                )

    def _fit(self, prompt: Prompt, params: Any) -> None:
        """A limit that the request did not set, or that is the whole context, is lowered to fit."""
        most_keys, length = self._config.model_config.max_model_len, prompt.tokens.length
        most = unspread(most_keys, prompt.fork)[0] - length + 1
        if params.max_tokens is None or params.max_tokens >= most_keys - length:
            params.max_tokens = min(most_keys - length, most)
        elif params.max_tokens == self._default_limit:
            params.max_tokens = min(params.max_tokens, most)
        if (asked := max(params.max_tokens, params.min_tokens)) > most:
            raise ValueError(
                f"with contrast each new token takes two of the context's {most_keys} places, so "
                f"{most} fit after this prompt of {length}, and the request wants {asked}"
            )

    @contextlib.contextmanager
    def _refusing(self, hashes: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            # The front end has noted these pictures as sent, and would not send them again.
            self._renderer.queue_mm_cache_invalidations(hashes)
            raise VLLMValidationError(str(error)) from None


def _set_up(stock: Stock, processor: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(processor, *args, **kwargs)
    processor.tvai = Gate(processor) if KEY in processor.vllm_config.additional_config else None


def _gate(processor: Any) -> Gate | None:
    return getattr(processor, "tvai", None)


def _process(stock: Stock, processor: Any, /, *args: Any, **kwargs: Any) -> Any:
    request = stock(processor, *args, **kwargs)
    if gate := _gate(processor):
        if request.resumable:
            raise VLLMValidationError("TVAI needs the whole prompt, and takes no streamed input")
        features = request.mm_features or ()
        places, hashes = [f.mm_position for f in features], [f.mm_hash for f in features]
        gate.admit(request.prompt_token_ids, places, hashes, request.sampling_params)
    return request


def _received(stock: Stock, serving: Any, /, request: Any) -> Any:
    if gate := _gate(serving.input_processor):
        beam_search = getattr(request, "use_beam_search", False)
        gate.check_arguments(getattr(request, "vllm_xargs", None), beam_search)
    return stock(serving, request)


def _rendered(
    stock: Stock, serving: Any, /, request_id: str, inputs: Any, params: Any, lora_request: Any
) -> None:
    gate, has_tokens = _gate(serving.input_processor), isinstance(inputs, dict) and "type" in inputs
    if gate and has_tokens and isinstance(params, SamplingParams):
        places, hashes = (
            [x for kind in inputs.get(name, {}).values() for x in kind]
            for name in ("mm_placeholders", "mm_hashes")
        )
        gate.admit(inputs["prompt_token_ids"], places, hashes, params)
    stock(serving, request_id, inputs, params, lora_request)


def _beam_search(stock: Stock, llm: Any, /, *args: Any, **kwargs: Any) -> Any:
    if gate := _gate(llm.llm_engine.input_processor):
        gate.check_arguments(None, beam_search=True)
    return stock(llm, *args, **kwargs)

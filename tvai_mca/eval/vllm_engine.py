"""The engine that runs vLLM."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image

from tvai_mca.eval.engine import Answer, BadPictureError, Order
from tvai_mca.hf.config import settings_of
from tvai_mca.method.settings import Settings
from tvai_mca.vllm import engine_options
from tvai_mca.vllm.service import Service


class VllmEngine:
    """It serves one method: that of `changes`, keywords of `configure`. `options` are `LLM`'s."""

    def __init__(
        self, name: str, tiles: bool, changes: Mapping[str, Any], options: Mapping[str, Any]
    ) -> None:
        ours = engine_options(**changes)

        import vllm

        self._name, self._tiles = name, tiles
        defaults = {"limit_mm_per_prompt": {"image": 1, "video": 0}, "seed": 0}
        self._llm = vllm.LLM(name, **defaults | dict(options) | ours)
        self._service = Service.of(self._llm.llm_engine.vllm_config)

    def settings(self, **changes: Any) -> Settings:
        return settings_of(self._service.config, changes)

    def identity(self) -> dict[str, Any]:
        dtype = str(self._llm.model_config.dtype).removeprefix("torch.")
        run = {"engine": "vllm", "model": self._name, "dtype": dtype, "tiles": self._tiles}
        return run | {"weights": self._llm.collective_rpc("fingerprint")[0]}

    def answer(
        self, pictures: Mapping[Path, Image], orders: Sequence[Order]
    ) -> Iterator[list[Answer]]:
        from vllm.exceptions import VLLMValidationError

        paths = list(pictures)
        for order in orders:
            if order.settings != self._service.settings:
                raise ValueError("this engine was started with other settings")
            try:
                yield self._chat([pictures[paths[ask.entry]] for ask in order.asks], order)
            except (ValueError, VLLMValidationError):
                for ask in order.asks:  # find the picture that is at fault
                    brief = Order([ask], order.settings, order.sampling._replace(max_new_tokens=1))
                    try:
                        self._chat([pictures[paths[ask.entry]]], brief)
                    except (ValueError, VLLMValidationError) as error:
                        reason = f"vLLM refuses it: {error.__cause__ or error}"
                        raise BadPictureError(paths[ask.entry], reason) from None
                raise

    def _chat(self, pictures: Sequence[Image], order: Order) -> list[Answer]:
        from vllm import SamplingParams

        sampling = order.sampling._asdict()
        del sampling["num_beams"]
        sampling["max_tokens"] = sampling.pop("max_new_tokens")
        if sampling["repetition_penalty"] is None:
            checkpoints = self._llm.get_default_sampling_params()
            sampling["repetition_penalty"] = checkpoints.repetition_penalty
        contents = (
            [{"type": "image_pil", "image_pil": picture}, {"type": "text", "text": ask.prompt}]
            for picture, ask in zip(pictures, order.asks, strict=True)
        )
        can_tile = self._service.config.model_type in ("idefics3", "smolvlm")
        outputs = self._llm.chat(
            [[{"role": "user", "content": content}] for content in contents],
            [SamplingParams(seed=ask.seed, **sampling) for ask in order.asks],
            use_tqdm=False,
            mm_processor_kwargs={"do_image_splitting": self._tiles} if can_tile else None,
        )
        texts = (output.outputs[0] for output in outputs)
        return [Answer(own.text.strip(), list(own.token_ids)) for own in texts]

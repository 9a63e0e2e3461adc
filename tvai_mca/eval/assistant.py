"""A model and its processor."""

import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image, new
from transformers.utils import is_peft_available

from tvai_mca.eval.pictures import load_picture
from tvai_mca.eval.tower import run_in_pieces
from tvai_mca.hf.config import NAME, configure
from tvai_mca.hf.models.families import family_of
from tvai_mca.method.settings import UNSTORED, Settings

PROBE, _BLANK = "What is this?", new("RGB", (224, 224))


class Assistant:
    """`tiles` lets a processor that can split a picture into tiles do so."""

    def __init__(self, name: str, dtype: str, device: torch.device, tiles: bool) -> None:
        if Path(name, "adapter_config.json").exists() and not is_peft_available():
            raise ImportError("it is an adapter, which needs peft: pip install peft")
        self.name, self.tiles = name, tiles
        self.dtype = fastest_dtype(device) if dtype == "auto" else getattr(torch, dtype)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            name, attn_implementation=NAME, dtype=self.dtype
        ).to(device)
        if device.type == "cpu":
            run_in_pieces(self.model)
        self._saved_positions = configure(self.model).positions
        self._splits: dict[str, tuple[list[int], list[int]]] = {}
        self.processor = _processor(name, self.model)
        self.processor.tokenizer.padding_side = "left"
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            self.processor.image_processor.do_image_splitting = tiles

    def stock(self, settings: Settings) -> Settings:
        """No boost and no contrast, with the positions that the checkpoint was trained with."""
        off: dict[str, Any] = {"alpha": 0, "beta": 0, "gamma": 1, **UNSTORED}
        return dataclasses.replace(settings, **off, positions=self._saved_positions)

    def encode(self, pictures: Sequence[Image], prompts: Sequence[str]) -> dict[str, Any]:
        if self.processor.chat_template is None:
            options = {"padding": True, "return_tensors": "pt"}
            return self._placed(self.processor(images=pictures, text=prompts, **options))
        contents = (
            [{"type": "image", "image": picture}, {"type": "text", "text": prompt}]
            for picture, prompt in zip(pictures, prompts, strict=True)
        )
        return self.encode_chats([[{"role": "user", "content": content}] for content in contents])

    def encode_chats(self, conversations: list[Any]) -> dict[str, Any]:
        inputs = self.processor.apply_chat_template(
            conversations,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        )
        return self._placed(inputs)

    def _placed(self, inputs: Any) -> dict[str, Any]:
        inputs.pop("labels", None)  # PaliGemma's processor adds them
        return dict(inputs.to(device=self.model.device, dtype=self.dtype))

    def generate(self, inputs: Mapping[str, Any], new_tokens: int, **options: Any) -> Any:
        """Greedy unless `options` differ. The output's `sequences` hold the new tokens only."""
        options = {"do_sample": False, "num_beams": 1, "max_new_tokens": new_tokens} | options
        output = self.model.generate(**inputs, return_dict_in_generate=True, **options)
        output["sequences"] = output.sequences[:, inputs["input_ids"].shape[1] :]
        return output

    def decode(self, tokens: Any) -> list[str]:
        return [t.strip() for t in self.processor.batch_decode(tokens, skip_special_tokens=True)]

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        ends = self.model.generation_config.eos_token_id
        return torch.tensor([] if ends is None else ends, dtype=torch.long).flatten().tolist()

    def until_end(self, tokens: list[int]) -> list[int]:
        ends = (n for n, token in enumerate(tokens) if token in self.end_tokens)
        return tokens[: next(ends, len(tokens)) + 1]

    def after_picture(self, prompt: str) -> list[int] | None:
        """The tokens that follow a picture and its first closing token in the prompt.

        None if the earlier ones, or their keys and values, depend on the prompt.
        """
        if prompt not in self._splits:
            family, inputs = family_of(self.model.config), self.encode([_BLANK], [prompt])
            ids, images = inputs["input_ids"][0].tolist(), family.token_ids(self.model.config)
            cut = max((n + 2 for n, token in enumerate(ids) if token in images), default=len(ids))
            reads_ahead = (family.blocks and family.blocks.prefix) or "qformer_input_ids" in inputs
            self._splits[prompt] = ids[:cut], [] if reads_ahead else ids[cut:]
        if prompt != PROBE:
            self.after_picture(PROBE)
        head, rest = self._splits[prompt]
        return rest if rest and head == self._splits[PROBE][0] else None

    def prefilled_bytes(self, picture: Path) -> int:
        """At least the size of the keys and values of a prompt with this picture."""
        length = self.encode([load_picture(picture)], [PROBE])["input_ids"].shape[1]
        text = self.model.config.get_text_config()
        return 2 * text.num_hidden_layers * text.hidden_size * length * self.dtype.itemsize


def _processor(name: str, model: Any) -> Any:
    """An adapter is often saved without a processor, or with a tokenizer alone: take its base's."""
    bases = [own.base_model_name_or_path for own in getattr(model, "peft_config", {}).values()]
    reason = ""
    for place in (name, *bases):
        try:
            processor = transformers.AutoProcessor.from_pretrained(place)
        except (OSError, ValueError) as error:
            reason = f" ({error})"
            continue
        if hasattr(processor, "image_processor"):
            return processor
    raise OSError(f"it has no processor; save the one that it was trained with there{reason}")


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Some CPUs multiply bfloat16 faster than float32 and some far slower, so try both."""
    if device.type != "cpu":
        old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
        return torch.float16 if old_gpu else torch.bfloat16

    def seconds(dtype: torch.dtype) -> float:
        """An image's rows through a layer, then the two rows of each of 64 decode steps."""
        weight, times = torch.ones(1024, 1024, dtype=dtype), []
        for rows in (256, 2) * 3:
            start = time.perf_counter()
            torch.nn.functional.linear(weight[:rows], weight)
            times.append(time.perf_counter() - start)
        return 2 * min(times[::2]) + 64 * min(times[1::2])

    return min((torch.float32, torch.bfloat16), key=seconds)

"""A model and its processor, asked about pictures under one or several settings."""

import dataclasses
import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image
from transformers.utils import is_peft_available

from tvai_mca.hf.compat import CACHE
from tvai_mca.hf.config import NAME, configure
from tvai_mca.hf.models.families import family_of
from tvai_mca.hf.runtime.cache import sequence_of
from tvai_mca.method.settings import Settings


class Assistant:
    """`tiles` lets a processor that can split a picture into tiles do so."""

    def __init__(self, name: str, dtype: str, device: torch.device, tiles: bool) -> None:
        if Path(name, "adapter_config.json").exists() and not is_peft_available():
            raise ImportError("it is an adapter, which needs peft: pip install peft")
        self.dtype = fastest_dtype(device) if dtype == "auto" else getattr(torch, dtype)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            name, attn_implementation=NAME, dtype=self.dtype
        ).to(device)
        self._saved_positions = configure(self.model).positions
        self.processor = _processor(name, self.model)
        self.processor.tokenizer.padding_side = "left"
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            self.processor.image_processor.do_image_splitting = tiles

    def stock(self, settings: Settings) -> Settings:
        """No boost and no contrast, with the positions that the checkpoint was trained with."""
        off: dict[str, Any] = {"alpha": 0, "beta": 0, "gamma": 1, "gains": None, "biases": None}
        return dataclasses.replace(settings, **off, positions=self._saved_positions)

    def fingerprint(self) -> str:
        """A hash of some values of every weight, which tells one training run from another."""
        digest = hashlib.sha256()
        for weight in self.model.parameters():
            sample = weight.detach().flatten()[:: weight.numel() // 251 + 1]
            digest.update(sample.float().cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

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
        """Greedy decoding. The output's `sequences` hold the new tokens only."""
        output = self.model.generate(
            **inputs,
            max_new_tokens=new_tokens,
            do_sample=False,
            num_beams=1,
            return_dict_in_generate=True,
            **options,
        )
        output["sequences"] = output.sequences[:, inputs["input_ids"].shape[1] :]
        return output

    def decode(self, tokens: torch.Tensor) -> list[str]:
        return [t.strip() for t in self.processor.batch_decode(tokens, skip_special_tokens=True)]

    def answer(
        self, inputs: Mapping[str, Any], arms: Mapping[str, Settings], new_tokens: int
    ) -> Iterator[tuple[str, list[str]]]:
        """Each arm's answers. Arms with the same positions share one image encoding and prefill."""
        config, shape = self.model.config, inputs["input_ids"].shape
        per_token = {
            name: x
            for name, x in inputs.items()
            if name.endswith(("_ids", "attention_mask")) and x.shape == shape
        }
        # A prefix sees the prompt's last token, and InstructBLIP encodes on every call.
        blocks = family_of(config).blocks
        can_share = not (blocks and blocks.prefix) and "qformer_input_ids" not in inputs
        caches: dict[str, Any] = {}
        for arm, settings in arms.items():
            cache = caches.get(settings.positions)
            if cache is not None and (sequence := sequence_of(cache)) and sequence.whole:
                cache.crop(shape[1] - 1 - cache.get_seq_length())
                output = self.generate(per_token, new_tokens, **{CACHE: cache}, tvai=vars(settings))
            else:
                output = self.generate(inputs, new_tokens, tvai=vars(settings))
                caches[settings.positions] = output[CACHE] if can_share else None
            yield arm, self.decode(output.sequences)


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

"""The one real model that the tests download, and optional data kept beside the checkout."""

import functools
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from transformers.models.idefics3.modeling_idefics3 import Idefics3Encoder

from tests.support.devices import DEVICE
from tvai_mca.benchmarks.tiny_models import make_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs the optional data folder")


def require(file="model.safetensors"):
    """Skip the calling test unless this file of the model is cached or can be downloaded."""
    if reason := _why_not(file):
        pytest.skip(f"needs {SMOLVLM}, which is not cached and cannot be downloaded ({reason})")


@functools.cache
def _why_not(file):
    if isinstance(huggingface_hub.try_to_load_from_cache(SMOLVLM, file), str):
        return None
    try:  # one request, where a download would retry
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(SMOLVLM, file), timeout=10)
    except Exception as error:  # its kind depends on the release's HTTP library
        return type(error).__name__
    return None


@functools.cache
def processor():
    require("tokenizer.json")
    return transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)


def load():
    require()
    return transformers.AutoModelForImageTextToText.from_pretrained(
        SMOLVLM, attn_implementation="tvai_triton", dtype=torch.float32
    ).to(DEVICE)


def see_each_picture_once(patch):
    """The vision tower is transformers' own, and the slowest part."""
    encode, seen = Idefics3Encoder.forward, {}

    def remembered(self, inputs_embeds, **keywords):
        keys = [picture.detach().cpu().numpy().tobytes() for picture in inputs_embeds]
        if not seen.keys() >= set(keys):
            seen.update(zip(keys, encode(self, inputs_embeds, **keywords)[0].detach(), strict=True))
        return transformers.modeling_outputs.BaseModelOutput(torch.stack([seen[k] for k in keys]))

    patch.setattr(Idefics3Encoder, "forward", remembered)


def save_tiny(folder):
    """A model with random weights and the real tokenizer, which takes 12×12 pictures."""
    real = processor()
    size = {"longest_edge": 12}
    pictures = type(real.image_processor)(size=size, max_image_size=size, do_image_splitting=False)
    type(real)(pictures, real.tokenizer, 9, real.chat_template).save_pretrained(folder)
    model = make_model("idefics3", vocab_size=len(real.tokenizer))
    model.config.image_token_id = real.image_token_id
    model.save_pretrained(folder)
    return folder


def messages(image, text, system=None):
    turns = [{"role": "system", "content": [{"type": "text", "text": system}]}] if system else []
    content = [{"type": "image", "image": image}, {"type": "text", "text": text}]
    return [*turns, {"role": "user", "content": content}]


def encode(*conversations):
    return (
        processor()
        .apply_chat_template(
            list(conversations),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True, "padding_side": "left"},
        )
        .to(DEVICE)
    )

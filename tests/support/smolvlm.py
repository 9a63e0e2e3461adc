"""The one real model that the tests download, and optional data kept beside the checkout."""

import functools
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.devices import DEVICE

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs the optional data folder")


@functools.cache
def processor():
    return transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)


def load():
    return transformers.AutoModelForImageTextToText.from_pretrained(
        SMOLVLM, attn_implementation="tvai_triton", dtype=torch.float32
    ).to(DEVICE)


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

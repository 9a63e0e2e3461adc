"""Tiny random-weight models of every family, and batches for them. The tests use them too."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor

Fields = dict[str, Any]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAD, IMAGE, VIDEO, OPEN, CLOSE = 0, 60, 61, 62, 63
DEPTH = 3


def _text(model_type: str | None = None, **changes: Any) -> Fields:
    fields = {
        "vocab_size": 64,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_hidden_layers": DEPTH,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "initializer_range": 0.25,
        "pad_token_id": PAD,
        "bos_token_id": 1,
        "eos_token_id": None,
    }
    return fields | changes | ({"model_type": model_type} if model_type else {})


def _tower(model_type: str | None = None, **changes: Any) -> Fields:
    fields = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 12,
        "patch_size": 3,
    }
    return fields | changes | ({"model_type": model_type} if model_type else {})


def _qwen(**tower: Any) -> Fields:
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    shared = {"depth": 2, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 2}
    return {
        "text_config": _text(rope_parameters=rope),
        "vision_config": shared | tower,
        "video_token_id": VIDEO,
        "vision_start_token_id": OPEN,
        "vision_end_token_id": CLOSE,
    }


_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
_ALTERNATING: Fields = {
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 8,
}
_TILED = {"image_grid_pinpoints": [[12, 24], [24, 12]]}
_IDEFICS = {
    "text_config": _text("llama"),
    "vision_config": _tower(patch_size=2),
    "scale_factor": 2,
    "pad_token_id": PAD,
}
_SQUARE, _TILES = (4, 4, False), [(4, 4, False), (4, 8, True)]

# Each family's config, and one image's grids (or, without any, its number of tokens).
FAMILIES: dict[str, tuple[Fields, Any]] = {
    "llava": (
        {"text_config": _text("llama"), "vision_config": _tower("clip_vision_model")},
        [_SQUARE],
    ),
    "llava_next": (
        {
            "text_config": _text("mistral", sliding_window=11),
            "vision_config": _tower("clip_vision_model"),
            **_TILED,
        },
        _TILES,
    ),
    "llava_onevision": (
        {
            "text_config": _text("qwen2"),
            "vision_config": _tower("siglip_vision_model"),
            "video_token_id": VIDEO,
            **_TILED,
        },
        _TILES,
    ),
    "idefics3": (_IDEFICS, [(3, 3, False)]),
    "smolvlm": (_IDEFICS, [(3, 3, False)]),
    "internvl": (
        {
            "text_config": _text("qwen2"),
            "vision_config": _tower(patch_size=2),
            "image_seq_length": 9,
        },
        [(3, 3, False)],
    ),
    "qwen2_vl": (_qwen(embed_dim=16, hidden_size=32), 6),
    "qwen2_5_vl": (_qwen(**_QWEN_TOWER, fullatt_block_indexes=[1], window_size=8), 6),
    "qwen3_vl": (_qwen(**_QWEN_TOWER, num_position_embeddings=16, deepstack_visual_indexes=[0]), 6),
    "gemma3": (
        {
            "text_config": _text(**_ALTERNATING),
            "vision_config": _tower(),
            "mm_tokens_per_image": 16,
        },
        [_SQUARE],
    ),
    "paligemma": (
        {
            "text_config": _text("gemma2", attn_logit_softcapping=2.0, **_ALTERNATING),
            "vision_config": _tower("siglip_vision_model"),
            "projection_dim": 32,
            "hidden_size": 32,
        },
        [_SQUARE],
    ),
    "instructblip": (
        {
            "text_config": _text("llama"),
            "vision_config": _tower(),
            "qformer_config": _tower(vocab_size=8, encoder_hidden_size=16, num_hidden_layers=1),
            "num_query_tokens": 5,
        },
        5,
    ),
}
GRID_FAMILIES = [name for name, (_, image) in FAMILIES.items() if isinstance(image, list)]


def make_config(family: str, **text: Any) -> Any:
    if family not in FAMILIES:
        return transformers.AutoConfig.for_model(family, **_text(**text))
    fields = copy.deepcopy(FAMILIES[family][0])
    fields["text_config"] |= text
    config = transformers.AutoConfig.for_model(family, **fields)
    config.image_token_id = IMAGE
    return config


def make_model(family: str, implementation: Any = "eager", **text: Any) -> Any:
    """The same weights every time. A name outside FAMILIES gives a language model alone."""
    auto = transformers.AutoModelForImageTextToText
    auto = auto if family in FAMILIES else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(make_config(family, **text), attn_implementation=implementation)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("query_tokens", "mm_input_projection_weight")):  # they start at zero
                parameter.normal_()
    model.generation_config.pad_token_id = PAD
    return model.eval().to(DEVICE)


def make_batch(family: str, *prompts: str, side: str = "left") -> dict[str, Tensor]:
    """Each prompt is a string: "I" is an image, and a digit is that many text tokens."""
    image = FAMILIES[family][1]
    size = image if isinstance(image, int) else sum(h * (w + newline) for h, w, newline in image)
    qwen = family.startswith("qwen")
    image_ids = [OPEN] * qwen + [IMAGE] * size + [CLOSE] * qwen
    rows, pictures = [], []
    for prompt in prompts:  # a prompt gets the same tokens and pixels in any batch
        generator = torch.Generator().manual_seed(sum(prompt.encode()))
        words = (
            p if p == "I" else torch.randint(2, IMAGE, (int(p),), generator=generator)
            for p in prompt
        )
        rows.append([t for p in words for t in (image_ids if isinstance(p, str) else p.tolist())])
        pictures.append(torch.randn(prompt.count("I"), 3, 3, 12, 12, generator=generator))
    ids = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(row) for row in rows], batch_first=True, padding_value=PAD, padding_side=side
    )
    batch = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
    if (ids == IMAGE).any():
        batch |= _pixels(family, pictures)
    if qwen:
        batch["mm_token_type_ids"] = (ids == IMAGE).int()
    if family in ("gemma3", "paligemma"):
        batch["token_type_ids"] = (ids == IMAGE).long() * (family == "gemma3")
    return {name: value.to(DEVICE) for name, value in batch.items()}


def _pixels(family: str, pictures: list[Tensor]) -> dict[str, Tensor]:
    tiles = torch.cat(pictures)
    count = len(tiles)
    if family.startswith("qwen"):
        patches = tiles.flatten(1)[:, : 24 * 24].reshape(-1, 24)
        return {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 6]] * count)}
    if family in ("llava_next", "llava_onevision"):
        return {"pixel_values": tiles, "image_sizes": torch.tensor([[12, 24]] * count)}
    if family in ("idefics3", "smolvlm"):
        by_row = torch.nn.utils.rnn.pad_sequence([p[:, 0] for p in pictures], batch_first=True)
        return {"pixel_values": by_row}
    queries = {"qformer_input_ids": torch.tensor([[3, 4]] * count)}
    return {"pixel_values": tiles[:, 0]} | (queries if family == "instructblip" else {})

"""Tiny random-weight models of every family, and batches for them."""

import copy
import dataclasses
import functools

import torch
import transformers

import tvai_mca
from benchmarks import two_pass
from benchmarks.two_pass import Method
from tests.support.devices import DEVICE
from tvai_mca.hf.compat import CACHE

NAME = "tvai_triton"
PAD, IMAGE, VIDEO, OPEN, CLOSE = 0, 60, 61, 62, 63
DEPTH = 3

# Strong, and different from layer to layer, so that a mistake moves the scores.
TVAI = Method(alpha=0.9, beta=0.6, gamma=1.3, text_layers=(0, 1), image_layers=(1, 2))
BOOST = dataclasses.replace(TVAI, gamma=1.0)
OFF = Method()


def _text(model_type=None, **changes):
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


def _tower(model_type=None, **changes):
    fields = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 12,
        "patch_size": 3,
    }
    return fields | changes | ({"model_type": model_type} if model_type else {})


def _qwen(**tower):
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
_ALTERNATING = {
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
FAMILIES = {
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


def make_config(family, **text):
    if family not in FAMILIES:
        return transformers.AutoConfig.for_model(family, **_text(**text))
    fields = copy.deepcopy(FAMILIES[family][0])
    fields["text_config"] |= text
    config = transformers.AutoConfig.for_model(family, **fields)
    config.image_token_id = IMAGE
    return config


def make_model(family, implementation="eager", **text):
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


def ours(family, method=TVAI, backend=None, **text):
    model = make_model(family, NAME, **text)
    apply(model, method, backend)
    return model


def apply(model, method, backend=None):
    fields = dataclasses.asdict(method)
    scheme = "manhattan" if fields.pop("grids") else "raster"
    tvai_mca.configure(model, **fields, positions=scheme, backend=backend)


@functools.cache
def oracle(family, **text):
    return two_pass.install(make_model(family, **text))


def with_mca(method, family="llava"):
    return dataclasses.replace(method, grids=FAMILIES[family][1])


def make_batch(family, *prompts, side="left"):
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


def _pixels(family, pictures):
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


def generate(model, batch, new_tokens=5, **options):
    return model.generate(
        **batch,
        max_new_tokens=new_tokens,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )


def cache_of(output):
    return output[CACHE]


def assert_scores(actual, expected):
    """Log-probabilities agree within 1e-4, and the same tokens are cut off."""
    cut = expected.isinf()
    assert torch.equal(actual < -1000, cut)
    torch.testing.assert_close(actual[~cut], expected[~cut], atol=1e-4, rtol=0)


def assert_matches_two_pass(output, reference, batch, method):
    """Each step's scores are those of the two-pass method, given the same tokens."""
    two = two_pass.TwoPass(reference, batch, method)
    new = output.sequences[:, -len(output.logits) :]
    for step, logits in enumerate(output.logits):
        assert_scores(logits if method.gamma != 1 else logits.log_softmax(-1), two(new[:, :step]))


def assert_same(actual, expected, rows=slice(None)):
    """Two runs of ours gave the same tokens and scores; `rows` picks from the first."""
    steps = len(expected.logits)
    assert torch.equal(actual.sequences[rows, -steps:], expected.sequences[:, -steps:])
    for own, other in zip(actual.logits, expected.logits, strict=True):
        assert_scores(own[rows], other.masked_fill(other < -1000, -torch.inf))

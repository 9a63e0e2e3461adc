"""What a tiny model of each image-text type is made of, and what its processor would give it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Fields = dict[str, Any]
# From each prompt's noise, (images, 3, 3, 12, 12), to the batch's image inputs.
Pixels = Callable[[list[Tensor]], dict[str, Tensor]]

PAD, IMAGE, VIDEO, OPEN, CLOSE = 0, 60, 61, 62, 63
DEPTH = 3


def _each(*shape: int, **rows: list[Any]) -> Pixels:
    """Every image adds an array of this shape to `pixel_values`, and these rows to the rest."""

    def pixels(pictures: list[Tensor]) -> dict[str, Tensor]:
        noise = torch.cat(pictures).flatten(1)
        values = noise[:, : math.prod(shape)].reshape(-1, *shape[1:])
        others = {name: torch.tensor(own * len(noise)) for name, own in rows.items()}
        return {"pixel_values": values} | others

    return pixels


def _patches(*shape: int, **rows: list[Any]) -> Pixels:
    """A grid of 4×6 patches of this shape, which merge into 6 tokens."""
    return _each(24, *shape, image_grid_thw=[[1, 4, 6]], **rows)


def _by_row(pictures: list[Tensor]) -> dict[str, Tensor]:
    return {"pixel_values": pad_sequence([p[:, 0] for p in pictures], batch_first=True)}


def _by_row_with_mask(pictures: list[Tensor]) -> dict[str, Tensor]:
    real = [torch.ones(len(p), dtype=torch.bool) for p in pictures]
    return _by_row(pictures) | {"pixel_attention_mask": pad_sequence(real, batch_first=True)}


def _two_resolutions(pictures: list[Tensor]) -> dict[str, Tensor]:
    tiles = torch.cat(pictures)
    return {"pixel_values": tiles[:, 0], "high_res_pixel_values": tiles[:, 1]}


def _strip(pictures: list[Tensor]) -> dict[str, Tensor]:
    """All the images' patches side by side, 8×12 of one pixel each."""
    batch = _each(1, 3, 1, 96, target_sizes=[[8, 12]])(pictures)
    return batch | {"pixel_values": torch.cat(list(batch["pixel_values"]), dim=-1)[None]}


class Family(NamedTuple):
    """A config, and how an image enters a prompt."""

    fields: Fields
    image: Any  # one image's grids as (height, width, newline), or else its number of tokens
    pixels: Pixels = _each(1, 3, 12, 12)
    tokens: Sequence[int] = ()  # one image's ids, where there are markers among them
    types: Mapping[str, Sequence[int]] = {}  # per-token inputs, which are 1 at these ids
    leading: bool = False  # a prompt has one image, and starts with it


# A config gets those of these fields that it declares, unless its entry below says otherwise.
SMALL_TEXT: Fields = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts"], 2),
    **dict.fromkeys(["n_group", "topk_group", "n_shared_experts", "first_k_dense_replace"], 1),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["shared_intermediate_size", "dense_intermediate_size"], 16),
    **dict.fromkeys(["intermediate_size_mlp", "moe_hidden_size", "share_expert_dim"], 16),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"], 8),
    **dict.fromkeys(["v_head_dim", "linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["logit_scale", "output_multiplier"], 0.5),
    "qk_scale_factor": 1.5,
}
SMALL_TOWER: Fields = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "mlp_dim", "num_position_embeddings"], 16),
    **dict.fromkeys(["num_hidden_layers", "depth", "patch_size"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["out_hidden_size", "text_hidden_size", "base_channels"], 32),
    **dict.fromkeys(["head_dim", "output_channels", "latent_channels", "window_size"], 8),
    **dict.fromkeys(["num_embeddings", "codebook_size", "embed_dim"], 8),
    **dict.fromkeys(["pos_emb_height", "pos_emb_width"], 4),
    **dict.fromkeys(["fullatt_block_indexes", "global_attn_indexes"], (1,)),
    "deepstack_visual_indexes": [0],
    "channel_multiplier": [1, 1],
    "num_res_blocks": 1,
    "image_size": 12,
}


def text_fields(model_type: str | None = None, **changes: Any) -> Fields:
    """The language model's fields."""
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


def _parts(text: Fields, tower: str | Fields | None = None, **others: Any) -> Fields:
    vision = {"model_type": tower} if isinstance(tower, str) else tower or {}
    return {"text_config": text, "vision_config": vision} | others


def _tower(model_type: str | None = None, **changes: Any) -> Fields:
    """A tower that sees 4×4 patches, where the rule gives 6×6."""
    return {"patch_size": 3} | changes | ({"model_type": model_type} if model_type else {})


def _axes(*sections: int, **changes: Any) -> Fields:
    return {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)} | changes


def _marked(count: int) -> list[int]:
    return [OPEN, *[IMAGE] * count, CLOSE]


_MM = {"mm_token_type_ids": [IMAGE]}
_VIDEO: Fields = {"video_token_id": VIDEO}
_VISION_MARKS: Fields = {"vision_start_token_id": OPEN, "vision_end_token_id": CLOSE, **_VIDEO}
_IMAGE_MARKS: Fields = {"image_start_token_id": OPEN, "image_end_token_id": CLOSE, **_VIDEO}


def _like_qwen(
    text: Fields, tower: str | Fields | None = None, width: int = 24, **others: Any
) -> Family:
    """Patches between two markers, and positions with several axes."""
    fields = _parts(text, tower, **(others or _VISION_MARKS))
    return Family(fields, 6, _patches(width), _marked(6), _MM)


_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_WINDOW: Fields = {"sliding_window": 9, "layer_types": [_SLIDING, _FULL, _SLIDING]}
_QWEN_WINDOW: Fields = _WINDOW | {"use_sliding_window": True}
_GEMMA_WINDOW: Fields = _WINDOW | {"query_pre_attn_scalar": 8}
_SPARSE = ["dense", "sparse", "sparse"]

_LLAMA, _QWEN2 = text_fields("llama"), text_fields("qwen2")
_QWEN3 = text_fields("qwen3", **_QWEN_WINDOW)
_COHERE2 = text_fields("cohere2", **_WINDOW)
_MROPE = text_fields(rope_parameters=_axes(2, 3, 3))
_HALF_MROPE = text_fields(rope_parameters=_axes(2, 1, 1, partial_rotary_factor=0.5))
_QWEN3_5 = _HALF_MROPE | {"num_hidden_layers": 4, "layer_types": [_LINEAR, _FULL] * 2}
_GEMMA4 = text_fields(
    num_hidden_layers=4,
    layer_types=[_SLIDING, _FULL] * 2,
    sliding_window=9,
    num_kv_shared_layers=2,
    global_head_dim=32,
    use_bidirectional_attention="vision",
)

_CLIP, _SIGLIP = _tower("clip_vision_model"), _tower("siglip_vision_model")
_QFORMER = _tower(vocab_size=8, encoder_hidden_size=16, num_hidden_layers=1)
_SQUARE, _SMALL_SQUARE = [(4, 4, False)], [(3, 3, False)]
_TILED, _TILES = {"image_grid_pinpoints": [[12, 24], [24, 12]]}, [(4, 4, False), (4, 8, True)]
_TILE_PIXELS = _each(1, 3, 3, 12, 12, image_sizes=[[12, 24]])
_IDEFICS = Family(_parts(_LLAMA, scale_factor=2, pad_token_id=PAD), _SMALL_SQUARE, _by_row)
_GEMMA3 = Family(
    _parts(text_fields(**_GEMMA_WINDOW), _tower(), mm_tokens_per_image=16),
    _SQUARE,
    types={"token_type_ids": [IMAGE]},
)

# These keep the weights that transformers draws for them; those in REDRAWN get new ones.
AS_INITIALIZED: dict[str, Family] = {
    "llava": Family(_parts(_LLAMA, _CLIP), _SQUARE),
    "llava_next": Family(
        _parts(text_fields("mistral", sliding_window=11), _CLIP, **_TILED), _TILES, _TILE_PIXELS
    ),
    "llava_onevision": Family(_parts(_QWEN2, _SIGLIP, **_VIDEO, **_TILED), _TILES, _TILE_PIXELS),
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "internvl": Family(_parts(_QWEN2, image_seq_length=9), _SMALL_SQUARE),
    "qwen2_vl": _like_qwen(_MROPE, {"embed_dim": 16, "hidden_size": 32}),
    "qwen2_5_vl": _like_qwen(_MROPE),
    "qwen3_vl": _like_qwen(_MROPE),
    "gemma3": _GEMMA3,
    "paligemma": Family(
        _parts(
            text_fields("gemma2", attn_logit_softcapping=2.0, **_GEMMA_WINDOW),
            _SIGLIP,
            projection_dim=32,
            hidden_size=32,
        ),
        _SQUARE,
        types={"token_type_ids": []},
    ),
    "instructblip": Family(
        _parts(_LLAMA, _tower(), qformer_config=_QFORMER, num_query_tokens=5),
        5,
        _each(1, 3, 12, 12, qformer_input_ids=[[3, 4]]),
        leading=True,
    ),
}


def _cells(height: int, width: int) -> list[list[int]]:
    return [[x, y] for y in range(height) for x in range(width)]


def _omni(text: Fields, **audio: Any) -> Family:
    audio |= dict.fromkeys(["encoder_ffn_dim", "d_model", "num_mel_bins"], 8)
    audio |= {"encoder_layers": 1, "encoder_attention_heads": 2, "output_dim": 32}
    return Family(_parts(text, audio_config=audio, **_VISION_MARKS), 6, _patches(24), _marked(6))


def _minicpm(**others: Any) -> Family:
    text = _QWEN3_5 | {"model_type": "qwen3_5_text"}
    fields = _parts(text, {"patch_size": 1}, insert_layer_id=0, downsample_mode="16x", **others)
    return Family(fields | _VIDEO, 6, _strip, _marked(6))


_GLM = _like_qwen(_HALF_MROPE, **_IMAGE_MARKS)
_GLM46 = _like_qwen(_HALF_MROPE | {"model_type": "glm4v_text"}, "glm4v_vision", **_IMAGE_MARKS)
_GOT = Family(_parts(text_fields("qwen2", **_QWEN_WINDOW), {"patch_size": 1}), _SMALL_SQUARE)
_MUSE = _parts(text_fields(**_WINDOW), out_hidden_size=64, projector_hidden_size=16, **_VIDEO)
_PIXTRAL = _each(1, 3, 8, 12, image_sizes=[[8, 12]])
_TWO_ROWS = [*[IMAGE] * 3, OPEN, *[IMAGE] * 3, CLOSE]  # a text token ends each row
_CODES = range(52, 60)

REDRAWN: dict[str, Family] = {
    "apertus1p5": Family(
        _parts(
            text_fields(),
            {"resolution": 8, "attn_resolutions": []},
            audio_config={
                "num_filters": 2,
                "hidden_size": 8,
                "codebook_size": 4,
                "codebook_dim": 8,
            },
            audio_token_id=VIDEO,
            image_token_offset=_CODES[0],
            audio_token_offset=IMAGE,
        ),
        12,
        _each(1, 3, 6, 8, image_sizes=[[6, 8]]),
    ),
    "aria": Family(
        _parts(
            text_fields("aria_text"),
            _tower("idefics3_vision"),
            projector_patch_to_query_dict={16: 5},
        ),
        5,
    ),
    "aya_vision": Family(_parts(_COHERE2, "siglip_vision_model"), _SMALL_SQUARE),
    "blip-2": Family(
        _parts(
            text_fields("opt", ffn_dim=40, word_embed_proj_dim=32, num_key_value_heads=2),
            _tower(),
            qformer_config=_QFORMER,
            num_query_tokens=5,
        ),
        5,
        leading=True,
    ),
    "chameleon": Family(
        text_fields(
            vq_config={"resolution": 8},
            vocabulary_map={"<image>": IMAGE}
            | {f"IMGIMG{letter}Z": code for letter, code in zip("ABCDEFGH", _CODES, strict=True)},
        ),
        _SQUARE,
        _each(1, 3, 8, 8),
        _marked(16),
    ),
    "cohere2_vision": Family(
        _parts(_COHERE2, "siglip_vision_model", alignment_intermediate_size=32), _SMALL_SQUARE
    ),
    "cohere_compass": _like_qwen(
        text_fields(**_WINDOW, rope_parameters={_SLIDING: _axes(3, 3, 2), _FULL: None})
    ),
    "cosmos3_edge": _like_qwen(
        _MROPE, {"num_patches": 16}, 12, projector_hidden_size=16, **_VISION_MARKS
    ),
    "cosmos3_omni": _like_qwen(_MROPE | {"model_type": "qwen3_vl_text"}, "qwen3_vl_vision"),
    "deepseek_ocr2": Family(
        _parts(
            text_fields(mlp_layer_types=_SPARSE),
            {"sam_config": {"downsample_channels": [8, 16]}, "encoder_config": {"vocab_size": 8}},
        ),
        145,
    ),
    "deepseek_vl": Family(_parts(_LLAMA, _SIGLIP), _SQUARE),
    "deepseek_vl_hybrid": Family(
        _parts(_LLAMA, _SIGLIP, high_res_vision_config={"model_type": "sam_vision_model"}),
        _SQUARE,
        _two_resolutions,
    ),
    "emu3": Family(
        {
            "text_config": text_fields(attention_dropout=0.0),
            "vq_config": {"hidden_size": 32, "attn_resolutions": []},
            "vocabulary_map": {"<image>": IMAGE, "<|extra_200|>": CLOSE}
            | {f"<|visual token {i:06}|>": code for i, code in enumerate(_CODES)},
        },
        15,
        _each(1, 3, 6, 8, image_sizes=[[6, 8]]),
    ),
    "ernie4_5_vl_moe": _like_qwen(
        text_fields(rope_parameters=_axes(3, 3, 2), moe_intermediate_size=[16, 8]),
        width=12,
        **_IMAGE_MARKS,
    )._replace(types=_MM | {"moe_mm_token_type_ids": [OPEN, IMAGE, CLOSE]}),
    "exaone4_5": Family(
        _parts(text_fields("exaone4", **_WINDOW), "exaone4_5_vision", **_VIDEO), 6, _patches(24)
    ),
    "fuyu": Family(
        {
            "text_config": text_fields("persimmon", num_key_value_heads=2),
            "patch_size": 3,
            "hidden_size": 32,
        },
        6,
        _each(6, 27),
        _TWO_ROWS,
    ),
    "gemma4": Family(
        _parts(
            _GEMMA4
            | {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
            | {"enable_moe_block": True},
            {"pooling_kernel_size": 2, "position_embedding_size": 8},
            **_VIDEO,
        ),
        12,
        _each(1, 48, 12, image_position_ids=[_cells(6, 8)]),
        _marked(12),
        _MM,
    ),
    "gemma4_unified": Family(
        _parts(
            _GEMMA4 | {"attention_k_eq_v": True},
            {"pooling_kernel_size": 1, "mm_embed_dim": 16, "output_proj_dims": 16},
            **_VIDEO,
        ),
        12,
        _each(1, 12, 12, image_position_ids=[_cells(3, 4)]),
        _marked(12),
        _MM,
    ),
    "glm46v": _GLM46,
    "glm4v": _GLM,
    "glm4v_moe": _GLM,
    "glm_ocr": _like_qwen(_MROPE, **_IMAGE_MARKS),
    "glmga": _GLM46,
    "got_ocr2": _GOT,
    "granite4_vision": Family(
        _parts(
            text_fields("granite4_vision_text", attention_multiplier=0.3),
            _CLIP | {"hidden_size": 64},
            qformer_config={"model_type": "blip_2_qformer", "num_hidden_layers": 1}
            | {"hidden_size": 64, "encoder_hidden_size": 64, "cross_attention_frequency": 1},
            downsample_rate="1/2",
            deepstack_layer_map=[[-1, 0], [-2, 1]],
            spatial_target_layers=[2],
            **_TILED,
        ),
        14,
        _TILE_PIXELS,
    ),
    "granite_docling": Family(
        _parts(
            text_fields(attention_multiplier=0.3, embedding_multiplier=2.0, logits_scaling=2.0),
            {"scale_factor": 2, "use_fine_route": False},
        ),
        _SMALL_SQUARE,
        _by_row_with_mask,
    ),
    "hunyuan_vl": Family(
        _parts(text_fields(rope_parameters=_axes(2, 2, 2, 2)), {"max_image_size": 12}),
        10,
        _patches(12),
        _marked(10),
        _MM,
    ),
    "hyperclovax_vision_v2": Family(
        _parts(text_fields("hyperclovax"), "qwen2_5_vl_vision", **_VIDEO), 6, _patches(24)
    ),
    "idefics2": Family(
        _parts(
            text_fields("mistral", sliding_window=9),
            perceiver_config={"hidden_size": 32, "resampler_n_latents": 5, "resampler_depth": 1}
            | {"resampler_n_heads": 2, "resampler_head_dim": 8},
        ),
        5,
        _by_row,
    ),
    "instructblipvideo": Family(
        _parts(_LLAMA, _tower(), qformer_config=_QFORMER, num_query_tokens=3, video_token_id=IMAGE),
        6,
        _each(1, 2, 3, 12, 12, qformer_input_ids=[[3, 4]]),
        leading=True,
    ),
    "janus": Family(
        _parts(
            _LLAMA,
            _tower(projection_dim=32),
            vq_config={"projection_dim": 32, "image_token_embed_dim": 32},
        ),
        _SQUARE,
    ),
    "kimi_k25": Family(
        _parts(
            text_fields("deepseek_v3", num_key_value_heads=2, head_dim=8),
            projection_hidden_size=16,
            **_VISION_MARKS,
        ),
        6,
        _patches(3, 2, 2),
        _marked(6),
    ),
    "lfm2_vl": Family(
        _parts(
            text_fields(
                "lfm2", num_hidden_layers=4, layer_types=["conv", _FULL] * 2, block_multiple_of=8
            ),
            {"model_type": "siglip2_vision_model", "num_patches": 16},
            projector_hidden_size=16,
        ),
        6,
        _each(1, 24, 12, spatial_shapes=[[4, 6]], pixel_attention_mask=[[1] * 24]),
        _marked(6),
    ),
    "lfm3_vl": Family(
        _parts(
            text_fields(
                "lfm3",
                num_hidden_layers=4,
                layer_types=["conv", _SLIDING, _FULL, "conv"],
                sliding_window=9,
            ),
            {"layer_types": ["conv", _FULL]},
            projector_hidden_size=16,
            **_VISION_MARKS,
        ),
        6,
        _patches(24),
        _marked(6),
    ),
    "lighton_ocr": Family(_parts(_QWEN3, "pixtral"), 6, _PIXTRAL),
    "llama4": Family(
        _parts(
            text_fields(
                attention_chunk_size=7, no_rope_layers=[1, 0, 1], floor_scale=4, attn_scale=0.3
            ),
            {"intermediate_size": 64}
            | dict.fromkeys(
                ["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16
            ),
        ),
        9,
        tokens=_marked(9),
    ),
    "llava_next_video": Family(_parts(_LLAMA, _CLIP, **_VIDEO, **_TILED), _TILES, _TILE_PIXELS),
    "llava_onevision1_5": Family(_parts(_QWEN3, **_VISION_MARKS), 6, _patches(12), _marked(6)),
    "minicpm_ocr": _minicpm(),
    "minicpmv4_6": _minicpm(),
    "minicpmv4_7": _minicpm(
        image_start_id=OPEN, image_end_id=CLOSE, slice_start_id=64, slice_end_id=65, newline_id=66
    )._replace(types=_MM),
    "minimax_m3_vl": Family(
        _parts(text_fields(rotary_dim=8), projector_hidden_size=16, **_VIDEO), 6, _patches(24)
    ),
    "mistral3": Family(
        _parts(text_fields("mistral", sliding_window=9), "pixtral"), 6, _PIXTRAL, _TWO_ROWS
    ),
    "molmo2": Family(
        _parts(
            text_fields(additional_vocab_size=0),
            _tower(image_size=[12, 12]),
            adapter_config={"vision_feature_layer": [1, 0]},
        ),
        8,
        _each(
            1,
            16,
            27,
            image_token_pooling=[[2 * i, 2 * i + 1] for i in range(8)],
            image_grids=[[2, 4, 0, 0]],
            image_num_crops=[1],
        ),
        _marked(8),
        {"mm_token_type_ids": [OPEN, IMAGE, CLOSE]},
    ),
    "muse_glimmer": Family(_MUSE, 6, _patches(24)),
    "muse_spark": Family(
        _MUSE
        | {"audio_config": {"hidden_sizes": [4] * 4, "depths": [1] * 4, "num_hidden_layers": 4}},
        6,
        _patches(24),
    ),
    "nemotron_h_omni": Family(
        _parts(
            text_fields(
                "nemotron_h",
                num_hidden_layers=5,
                layers_block_type=[_LINEAR, _FULL, _LINEAR, _FULL, "moe"],
                mamba_num_heads=4,
                mamba_head_dim=8,
                ssm_state_size=8,
                n_groups=1,
                chunk_size=8,
                moe_shared_expert_intermediate_size=16,
            ),
            {"model_type": "radio", "max_img_size": 12, "video_temporal_patch_size": 2},
            vision_hidden_size=16,
            projector_hidden_size=16,
            **_VIDEO,
        ),
        6,
        _each(24, 12, image_grid_hw=[[4, 6]]),
    ),
    "ovis2": Family(
        _parts(
            text_fields("qwen2", **_QWEN_WINDOW),
            _tower(vocab_size=16),
            vocab_size=64,
            hidden_size=32,
            visual_indicator_token_ids=[OPEN, VIDEO, 64, 65, CLOSE],
        ),
        _SQUARE,
        tokens=_marked(16),
    ),
    "ovis2_5": Family(
        _parts(_QWEN3, {"vocab_size": 16}, **_IMAGE_MARKS), 6, _patches(12), _marked(6)
    ),
    "paddleocr_vl": _like_qwen(_MROPE)._replace(pixels=_patches(3, 2, 2)),
    "pp_chart2table": _GOT,
    "qianfan_ocr": Family(_parts(_QWEN3, image_seq_length=9), _SMALL_SQUARE),
    "qwen2_5_omni_thinker": _omni(_MROPE | _QWEN_WINDOW),
    "qwen3_5": _like_qwen(_QWEN3_5),
    "qwen3_5_moe": _like_qwen(_QWEN3_5),
    "qwen3_omni_moe_thinker": _omni(_MROPE, downsample_hidden_size=4),
    "qwen3_vl_moe": _like_qwen(_MROPE),
    "shieldgemma2": _GEMMA3,
    "step3p7": Family(
        _parts(text_fields(**_GEMMA_WINDOW, mlp_layer_types=_SPARSE), {"patch_size": 1}),
        _SMALL_SQUARE,
    ),
    "unlimited_ocr": Family(
        _parts(
            text_fields(sliding_window=7),
            {"sam_config": {"patch_size": 1, "downsample_channels": [8, 16]}, "encoder_config": {}},
        ),
        13,
    ),
    "video_llama_3": Family(
        _parts(text_fields("qwen2", **_QWEN_WINDOW), "video_llama_3_vision", **_VIDEO),
        6,
        _patches(12, image_merge_sizes=[2]),
    ),
    "video_llava": Family(_parts(_LLAMA, _CLIP, **_VIDEO), _SQUARE),
    "vipllava": Family(_parts(_LLAMA, _CLIP, vision_feature_layers=[-2, -1]), _SQUARE),
}

# What older releases of transformers call `pixel_values`.
OLDER_NAMES = {"fuyu": "image_patches", "video_llava": "pixel_values_images"}

ALL_FAMILIES = AS_INITIALIZED | REDRAWN

"""The table of model families. tests/models/test_families.py holds each to eager attention."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tvai_mca.hf.models import grids
from tvai_mca.hf.models.grids import Inputs
from tvai_mca.method.grids import Grid, Run


class Blocks(NamedTuple):
    """Runs of tokens that see each other: those whose value in the input `keyword` is in `types`.

    prefix: only the run that leads the prompt may be one.
    beat_window: a token sees its whole block, however short the sliding window.
    sliding_only: layers without a window stay causal.
    needs: a field of the text config and the value that turns blocks on.
    """

    keyword: str
    types: tuple[int, ...]
    prefix: bool = False
    beat_window: bool = False
    sliding_only: bool = False
    needs: tuple[str, str] | None = None


@dataclasses.dataclass(frozen=True)
class Family:
    """How a model type differs from LLaVA.

    Args:
        grids: a function (base model, runs, call keywords) -> the `Grid`s that fill the runs of
            image tokens, in order. Or, as a string, the reason why the family cannot use MCA.
        blocks: its bidirectional attention.
        per_token: further keywords of the decoder that are (B, L, ...).
        feature_mask: one of them that marks the tokens to which the decoder adds image features.
        tokens: the fields of the config that hold the ids of image and video tokens.
        features: the keyword of those features: a list or dict of (marked tokens, width) tensors.
    """

    grids: Callable[[Any, Sequence[Run], Inputs], Sequence[Grid]] | str = (
        "we do not know the grids of its image tokens"
    )
    blocks: Blocks | None = None
    per_token: tuple[str, ...] = ()
    feature_mask: str | None = None
    tokens: tuple[str, ...] = ("image_token_id", "video_token_id")
    features: str = "deepstack_visual_embeds"

    def token_ids(self, config: Any, only: Iterable[str] | None = None) -> list[int]:
        names = self.tokens if only is None else set(self.tokens).intersection(only)
        return [token for name in names if (token := getattr(config, name, None)) is not None]

    def blocks_of(self, config: Any) -> Blocks | None:
        needs = None if self.blocks is None else self.blocks.needs
        is_off = needs is not None and getattr(config.get_text_config(), needs[0]) != needs[1]
        return None if is_off else self.blocks


def _adding(mask: str, **others: Any) -> Family:
    return Family(per_token=(mask,), feature_mask=mask, **others)


_AXES = "its RoPE has several axes, and MCA gives a token one position"
_QUERIES = "its image tokens are learned queries, which form no grid"
_RECURRENT = "its recurrent layers read an image in raster order"
_GEMMA_4 = Blocks("mm_token_type_ids", (1, 2), needs=("use_bidirectional_attention", "vision"))

_TABLE = {
    "llava vipllava deepseek_vl deepseek_vl_hybrid janus": Family(grids.patches),
    "llava_next": Family(grids.llava_next),
    "llava_onevision": Family(grids.llava_onevision),
    "idefics3 smolvlm": Family(grids.shuffled_patches),
    "internvl qianfan_ocr": Family(grids.internvl),
    "gemma3 shieldgemma2": Family(grids.gemma3, Blocks("token_type_ids", (1,))),
    "paligemma": Family(
        grids.patches, Blocks("token_type_ids", (0,), prefix=True, beat_window=True)
    ),
    "gemma4": Family(blocks=_GEMMA_4._replace(sliding_only=True), per_token=("per_layer_inputs",)),
    "gemma4_unified": Family(blocks=_GEMMA_4._replace(beat_window=True)),
    "qwen2_vl qwen2_5_vl qwen2_5_omni_thinker paddleocr_vl cosmos3_edge hunyuan_vl": Family(_AXES),
    "glm4v glm4v_moe glm46v glmga glm_ocr": Family(_AXES),
    "qwen3_vl qwen3_vl_moe qwen3_omni_moe_thinker cosmos3_omni cohere_compass": _adding(
        "visual_pos_masks", grids=_AXES
    ),
    "ernie4_5_vl_moe": Family(_AXES, per_token=("moe_mm_token_type_ids",)),
    "granite4_vision": _adding("vision_mask", features="deepstack_features"),
    "granite_docling": _adding("visual_pos_masks"),
    "qwen3_5 qwen3_5_moe minicpmv4_6 minicpmv4_7 minicpm_ocr lfm2_vl lfm3_vl": Family(_RECURRENT),
    "instructblip instructblipvideo idefics2 aria": Family(_QUERIES),
    "aya_vision cohere2_vision mistral3 lighton_ocr llava_next_video video_llava": Family(),
    "llava_onevision1_5 ovis2 ovis2_5 video_llama_3 got_ocr2 pp_chart2table": Family(),
    "exaone4_5 hyperclovax_vision_v2 muse_glimmer muse_spark step3p7 minimax_m3_vl": Family(),
    "deepseek_ocr2 apertus1p5 emu3 fuyu llama4": Family(),
}
FAMILIES = {name: family for names, family in _TABLE.items() for name in names.split()}
SHIPPED = frozenset(FAMILIES)

_REFUSED = {
    "florence2 pix2struct pp_formulanet t5gemma2 udop vision-encoder-decoder": (
        "it is an encoder and a decoder"
    ),
    "blip evolla idefics mllama": "its decoder reads images by cross-attention",
    "dots3_note glm5_next hy_v4_vl mistral_large4 qwen4 qwen4_exp qwen4_moe": (
        "an index picks the keys that each query sees"
    ),
    "diffusion_gemma pi0 pi05": "it does not write one token at a time",
    "git kosmos-2 kosmos-2.5": "no token id marks its image tokens",
    "inkling2 inkling2_loop inkling_mm_model": "its attention adds a learned position bias",
    "blip-2 nemotron_h_omni": "its decoder is not a Llama-style stack under RoPE",
    "chameleon": "its decoder embeds the images itself",
    "kimi_k25": "its keys and values have different head sizes",
    "molmo2 molmo3": "its images see each other across the text between them",
    "unlimited_ocr": "its window spares the prompt",
    "fast_vlm gemma3n perception_lm": "no test has verified it, since its tower needs timm",
}
REFUSED = {name: reason for names, reason in _REFUSED.items() for name in names.split()}

# A language model alone, whose image tokens are those of `image_mask`.
TEXT_ONLY = Family(grids.whole_runs, tokens=())


def register_family(model_type: str, family: Family) -> None:
    """Let models whose `config.model_type` is `model_type` load with our attention.

    That is your word that `tvai-mca check --model` passes on such a model.
    """
    if not isinstance(family, Family):
        raise TypeError(f"family must be a tvai_mca.Family; got {type(family).__name__}")
    FAMILIES[model_type] = family


def family_of(config: Any) -> Family:
    return FAMILIES.get(config.model_type, TEXT_ONLY)


def unknown_family(model_type: str) -> ValueError:
    reason = REFUSED.get(model_type) or (
        "no test has verified it. If `tvai-mca check --model NAME` passes, call "
        f'tvai_mca.register_family("{model_type}", tvai_mca.Family()) before you load it'
    )
    return ValueError(f"tvai_triton does not support {model_type} models: {reason}")

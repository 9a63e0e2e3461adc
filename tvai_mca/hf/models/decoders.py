"""Which language models can run our attention."""

from typing import Any

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tvai_mca.hf.compat import implementation, stock_config_class, submodels
from tvai_mca.hf.config import NAME
from tvai_mca.hf.models.anatomy import ATTENTION, RECURRENT, layer_kinds, mixers
from tvai_mca.hf.models.families import FAMILIES, SHIPPED, TEXT_ONLY, family_of, unknown_family

# Looking like Llama is not enough. tests/models/test_decoders.py holds each of these to eager.
VERIFIED = frozenset(
    """
    afmoe apertus apertus1p5_text arcee aria_text axk1 beam bitnet cohere cohere2 cohere2_moe
    cohere_compass_text cosmos3_edge_text cwm deepseek_ocr2_text deepseek_v2 deepseek_v3 dots1
    emu3_text_model ergo ernie4_5 ernie4_5_moe ernie4_5_vl_moe_text exaone4 exaone_moe flex_olmo
    gemma gemma2 gemma3_text gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite
    glm4v_moe_text glm4v_text glm_image_text glm_ocr_text granite granite4_vision_text
    granite_docling_text granitemoe granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe
    hunyuan_vl_text hy_v3 hyperclovax jais2 kolibri1 laguna lfm2 lfm2_moe lfm3 llama llama4_text
    mellum minicpm3 minicpm5_moe minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mistral4
    mixtral molmo2_text molmo3_text muse_glimmer_text muse_spark_text nanochat olmo olmo2 olmo3
    olmoe paddleocr_vl_text persimmon phi phi3 phimoe qwen2 qwen2_5_omni_text qwen2_5_vl_text
    qwen2_moe qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_omni_moe_text
    qwen3_vl_moe_text qwen3_vl_text seed_oss smollm3 solar_open starcoder2 step3p5 vaultgemma youtu
    """.split()  # noqa: SIM905
)

_SINKS = "its attention has learned sinks"
_NO_KEYWORDS = "its layers do not pass keywords on to their attention"
_REASONS = {
    "diffllama": "each of its layers takes the difference of two attentions",
    "doge": "its attention adds a learned mask",
    "gpt_oss": _SINKS,
    "granite_swa": _SINKS,
    "granitemoe_swa": _SINKS,
    "nemotron": _NO_KEYWORDS,
    "stablelm": _NO_KEYWORDS,
}
# The decoders of families that the user has registered, and so has checked.
_vouched_for: set[str] = set()


def our_decoders(model: Any) -> list[Any]:
    """The Llama-style stacks of layers under RoPE in `model` that ask for our attention."""
    return [
        part
        for part in submodels(model)
        if implementation(part.config) == NAME
        and all(hasattr(part, name) for name in ("embed_tokens", "rotary_emb", "layers"))
    ]


def check_class(model: Any, config: Any) -> None:
    """Refuse a model of transformers' that is not verified, before it is built."""
    stock, text = stock_config_class(model), config.get_text_config().model_type
    if config.model_type in FAMILIES.keys() - SHIPPED and text not in _REASONS:
        _vouched_for.add(text)
    if stock is None or FAMILIES.keys() & {config.model_type, stock.model_type}:
        return
    if stock.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() - VERIFIED:
        raise unknown_family(stock.model_type)
    if stock.sub_configs:
        return
    if model.can_generate() or stock.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        _check_config(config, stock)


def check_decoder(decoder: Any) -> None:
    config = decoder.config
    _check_config(config, stock_config_class(decoder))
    kinds = layer_kinds(decoder)
    if not len(mixers(decoder)) == sum(kind in RECURRENT for kind in kinds) < len(kinds):
        raise unsupported(config, "it needs an attention layer, and one mixer in each other layer")
    for layer in (
        own for own, kind in zip(decoder.layers, kinds, strict=False) if kind in ATTENTION
    ):
        attention = getattr(layer, "self_attn", None)
        if not hasattr(attention, "layer_idx"):
            raise unsupported(config, "its layers have no `self_attn` with a `layer_idx`")
        if getattr(attention, "v_head_dim", 0) != getattr(attention, "qk_head_dim", 0):
            raise unsupported(config, "its keys and values have different head sizes")


def check_vouched_for(decoder: Any) -> None:
    """A decoder from outside transformers needs a registered family, which is known last."""
    if stock_config_class(decoder) is None and family_of(decoder.tvai_config) is TEXT_ONLY:
        raise unsupported(
            decoder.config, "it is not one of transformers', and its family is not registered"
        )


def unsupported(config: Any, reason: str) -> ValueError:
    return ValueError(f"{NAME} does not support this {config.model_type} language model: {reason}")


def restart_length(model: Any) -> int | None:
    """The length at which stock `generate` drops its cache, to rotate every key anew."""
    config = model.config
    restarts = config.model_type in ("phi3", "phimoe")
    if restarts and config.rope_parameters["rope_type"] == "longrope":
        return config.rope_parameters["original_max_position_embeddings"] + 1
    return None


def _check_config(config: Any, stock: Any) -> None:
    if odd := set(getattr(config, "layer_types", None) or ()) - {*ATTENTION, *RECURRENT}:
        raise unsupported(config, f"it has layers of type {', '.join(sorted(odd))}")
    if stock is not None and stock.model_type not in VERIFIED | _vouched_for:
        reason = "no test has verified that it computes what eager attention does"
        raise unsupported(config, _REASONS.get(stock.model_type, reason))

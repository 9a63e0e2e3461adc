"""Published strengths, and the defaults for a model."""

from typing import Any

# α, β and γ from the TVAI paper, by model and task.
PRESETS = {
    "llava-1.5/captions": (0.93, 0.5, 1.1),
    "llava-1.5/pope": (0.93, 0.5, 1.2),
    "llava-1.5/mmbench": (0.5, 0.5, 1.1),
    "minigpt-4/captions": (0.8, 0.4, 1.1),
    "minigpt-4/pope": (0.1, 0.1, 1.1),
    "shikra/captions": (0.8, 0.6, 1.2),
    "shikra/pope": (0.8, 0.6, 1.1),
    # The paper's strengths make other models repeat themselves.
    "generic": (0.2, 0.2, 1.1),
    "off": (0.0, 0.0, 1.0),
}

_PAPER_DEPTH = 32
PAPER_LAYERS = {"text_layers": (5, 21), "image_layers": (10, 31)}
_LARGEST_VICUNA_VOCABULARY = 33_000


def scale_layers(bounds: tuple[int, int], depth: int) -> range:
    """A half-open range of the paper's 32 layers, in a model of `depth`."""
    return range(*(round(bound * depth / _PAPER_DEPTH) for bound in bounds))


def preset_settings(name: str, config: Any) -> dict[str, Any]:
    """A preset's strengths, with the paper's layer ranges scaled to the model's depth."""
    depth = config.get_text_config().num_hidden_layers
    layers = {field: scale_layers(bounds, depth) for field, bounds in PAPER_LAYERS.items()}
    return dict(zip(("alpha", "beta", "gamma"), PRESETS[name], strict=True)) | layers


def default_preset(config: Any) -> str:
    """LLaVA-1.5 is a CLIP tower on Vicuna; the `llava` model type covers many other models too."""
    text = config.get_text_config()
    is_llava_1_5 = (
        config.model_type == "llava"
        and config.vision_config.model_type == "clip_vision_model"
        and text.model_type == "llama"
        and text.vocab_size <= _LARGEST_VICUNA_VOCABULARY
    )
    return "llava-1.5/captions" if is_llava_1_5 else "generic"

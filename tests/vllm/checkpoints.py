"""A tiny checkpoint of each served family, with a processor whose tokens are single bytes."""

import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import tvai_mca
from tvai_mca.benchmarks.tiny_models import make_config

_MARKS = {
    "pad_token": "<pad>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "image_token": "<image>",
    "video_token": "<video>",
}
_QWEN_MARKS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_IDEFICS_MARKS = {
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
    "end_of_utterance_token": "<end_of_utterance>",
    **{f"tile_{r}{c}_token": f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)},
}
_SQUARE = {"height": 12, "width": 12}
_TILES = {"size": {"longest_edge": 24}, "max_image_size": {"longest_edge": 12}}
_PATCHES = {"patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 400}}


def _template(image):
    parts = (
        "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + image + "' }}{% endfor %}"
    )
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    turns = "{% for m in messages %}{{ m.role[0] | upper }}:" + content + "|{% endfor %}"
    return turns + "{% if add_generation_prompt %}A:{% endif %}"


def _tokenizer(**marks):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    marks = _MARKS | marks
    usual = {name: marks.pop(name) for name in ("pad_token", "bos_token", "eos_token")}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=marks, **usual)


def _processor(family):
    template, bytes_only = _template("<image>"), _tokenizer()
    if family == "llava":
        pictures = hf.CLIPImageProcessor(size={"shortest_edge": 12}, crop_size=_SQUARE)
        return hf.LlavaProcessor(
            pictures, bytes_only, 3, "default", template, num_additional_image_tokens=1
        )
    if family == "idefics3":
        pictures = hf.Idefics3ImageProcessor(**_TILES)
        return hf.Idefics3Processor(pictures, _tokenizer(**_IDEFICS_MARKS), 9, template)
    if family == "smolvlm":
        pictures, videos = hf.SmolVLMImageProcessor(**_TILES), hf.SmolVLMVideoProcessor()
        return hf.SmolVLMProcessor(pictures, _tokenizer(**_IDEFICS_MARKS), videos, 9, template)
    if family == "internvl":
        marks = {"start_image_token": "<img>", "end_image_token": "</img>"}
        tokenizer = _tokenizer(
            **marks, image_token="<IMG_CONTEXT>", context_image_token="<IMG_CONTEXT>"
        )
        pictures = hf.GotOcr2ImageProcessor(size=_SQUARE, crop_to_patches=True, max_patches=2)
        videos = hf.InternVLVideoProcessor(size=_SQUARE)
        return hf.InternVLProcessor(pictures, tokenizer, videos, 9, _template("<IMG_CONTEXT>"))
    if family == "gemma3":
        marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
        tokenizer = _tokenizer(**marks, image_token="<image_soft_token>")
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # which vLLM looks for
        pictures = hf.Gemma3ImageProcessor(size=_SQUARE)
        return hf.Gemma3Processor(pictures, tokenizer, _template("<start_of_image>"), 16)
    kind, videos = {
        "qwen2_5_vl": (hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor),
        "qwen3_vl": (hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor),
    }[family]
    template = _template("<|vision_start|><|image_pad|><|vision_end|>")
    pictures = hf.Qwen2VLImageProcessor(**_PATCHES)
    return kind(pictures, _tokenizer(**_QWEN_MARKS), videos(**_PATCHES), template)


def save(family, folder, **settings):
    """It has four query heads, so that two processes can share them, and never writes an end."""
    processor = _processor(family)
    tokenizer = processor.tokenizer
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 64}
    config = make_config(family, **heads, vocab_size=len(tokenizer), initializer_range=0.15)
    if hasattr(config.vision_config, "out_hidden_size"):
        config.vision_config.out_hidden_size = 64
    if family == "qwen3_vl":  # as in its checkpoints; transformers always interleaves
        config.text_config.rope_parameters |= {
            "mrope_interleaved": True,
            "mrope_section": [4, 2, 2],
        }
    for name in ("image", "video", "vision_start", "vision_end", "boi", "eoi"):
        if hasattr(config, f"{name}_token_id"):
            setattr(config, f"{name}_token_id", getattr(tokenizer, f"{name}_token_id"))
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config, attn_implementation="tvai_triton")
    for name, weight in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # it starts at zero
            weight.data.normal_()
    if settings:
        tvai_mca.configure(model, **settings)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if family in ("llava", "gemma3"):  # vLLM knows the tower by the names in published checkpoints
        path, old, new = folder / "model.safetensors", "vision_tower.", "vision_tower.vision_model."
        save_file({name.replace(old, new): x for name, x in load_file(path).items()}, path)
    return str(folder)

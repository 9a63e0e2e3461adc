"""The table of model families."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

from tvai_mca.hf import grids
from tvai_mca.hf.grids import Grid, Inputs, Run


@dataclasses.dataclass(frozen=True)
class Family:
    """What we need to know of a model type, beyond `config.image_token_id` and `video_token_id`.

    Args:
        grids: a function (base model, runs, call keywords) -> the `Grid`s that fill the runs of
            image tokens, in order. Or, as a string, the reason why the family cannot use MCA.
        bidirectional: "images" if tokens of type 1 see their whole run; "prefix" if the leading
            tokens of type 0 see each other, whatever the sliding window.
        multi_axis: whether position ids are (3, B, L).
        token_mask: a (B, L) keyword of the decoder that marks tokens to which it adds features.
    """

    grids: Callable[[Any, Sequence[Run], Inputs], Sequence[Grid]] | str
    bidirectional: Literal["images", "prefix"] | None = None
    multi_axis: bool = False
    token_mask: str | None = None


_M_ROPE = "its RoPE has several axes, and MCA gives a token one position"

FAMILIES = {
    "llava": Family(grids.patches),
    "llava_next": Family(grids.llava_next),
    "llava_onevision": Family(grids.llava_onevision),
    "idefics3": Family(grids.shuffled_patches),
    "smolvlm": Family(grids.shuffled_patches),
    "internvl": Family(grids.internvl),
    "qwen2_vl": Family(_M_ROPE, multi_axis=True),
    "qwen2_5_vl": Family(_M_ROPE, multi_axis=True),
    "qwen3_vl": Family(_M_ROPE, multi_axis=True, token_mask="visual_pos_masks"),
    "gemma3": Family(grids.gemma3, bidirectional="images"),
    "paligemma": Family(grids.patches, bidirectional="prefix"),
    "instructblip": Family("its image tokens are learned queries, which form no grid"),
}

# A language model alone, whose image tokens are those of `image_mask`.
TEXT_ONLY = Family(grids.whole_runs)


def register_family(model_type: str, family: Family) -> None:
    """Let models whose `config.model_type` is `model_type` load with our attention."""
    if not isinstance(family, Family):
        raise TypeError(f"family must be a tvai_mca.Family; got {type(family).__name__}")
    FAMILIES[model_type] = family


def family_of(config: Any) -> Family:
    return FAMILIES.get(config.model_type, TEXT_ONLY)

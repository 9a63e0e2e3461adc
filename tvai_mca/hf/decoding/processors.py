"""The cut-off's place among the logits processors of `generate`."""

from typing import Any

import transformers
from torch import Tensor

from tvai_mca.method.branch import Contrast

_KEEP_THE_BEST_TOKEN = (
    transformers.TemperatureLogitsWarper,
    transformers.TopHLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.LogitNormalization,
)
_MAY_CHANGE_IT = (
    transformers.TypicalLogitsWarper,
    transformers.WatermarkLogitsProcessor,
    transformers.SynthIDTextWatermarkLogitsProcessor,
)


class CutOff(transformers.LogitsProcessor):
    def __init__(self, contrast: Contrast) -> None:
        self.contrast = contrast

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self.contrast.cut(scores)


def with_cut_off(processors: list[Any], contrast: Contrast, sampling: bool) -> Any:
    """Put the cut-off after the penalties, biases and bans, and before what shapes sampling.

    Without sampling, whatever can change the best token acts as a bias, and so comes first.
    """
    later = _KEEP_THE_BEST_TOKEN + _MAY_CHANGE_IT if sampling else _KEEP_THE_BEST_TOKEN
    place = max((i + 1 for i, p in enumerate(processors) if not isinstance(p, later)), default=0)
    return transformers.LogitsProcessorList(
        [*processors[:place], CutOff(contrast), *processors[place:]]
    )

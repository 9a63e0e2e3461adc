"""Where a model's attention goes, summed inside the fused kernels."""

from tvai_mca.lens.flow import flow
from tvai_mca.lens.gaze import gaze
from tvai_mca.lens.ratios import Ratios, record

__all__ = ["Ratios", "flow", "gaze", "record"]

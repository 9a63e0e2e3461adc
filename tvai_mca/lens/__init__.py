"""Where a model's attention goes, summed inside the fused kernels."""

from tvai_mca.lens.ratios import Ratios, record
from tvai_mca.lens.received import flow, gaze

__all__ = ["Ratios", "flow", "gaze", "record"]

"""Fused attention with the TVAI boost and the MCA mask."""

from tvai_mca import eval, lens, vllm
from tvai_mca.hf.config import configure
from tvai_mca.hf.models.families import Blocks, Family, register_family
from tvai_mca.interface import attention
from tvai_mca.layout import Layout
from tvai_mca.method.grids import Grid
from tvai_mca.method.settings import Settings
from tvai_mca.positions import grid_positions

__version__ = "0.3.0"
__all__ = [
    "Blocks",
    "Family",
    "Grid",
    "Layout",
    "Settings",
    "attention",
    "configure",
    "eval",
    "grid_positions",
    "lens",
    "register_family",
    "vllm",
]

"""Fused attention with the TVAI boost and the MCA mask."""

from tvai_mca.interface import attention
from tvai_mca.layout import Layout
from tvai_mca.positions import grid_positions

__all__ = ["Layout", "attention", "grid_positions"]

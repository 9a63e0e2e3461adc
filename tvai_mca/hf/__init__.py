"""`attn_implementation="tvai_triton"` for transformers.

Importing transformers takes seconds, so nothing here does: the swap is installed when the program
imports it.
"""

from tvai_mca.hf.families import Family, register_family
from tvai_mca.hf.grids import Grid
from tvai_mca.hf.imports import when_imported
from tvai_mca.hf.settings import configure

__all__ = ["Family", "Grid", "configure", "register_family"]

when_imported("transformers.modeling_utils", "tvai_mca.hf.swap")
when_imported("peft", "tvai_mca.hf.adapters")

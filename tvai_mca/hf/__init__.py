"""`attn_implementation="tvai_triton"` for transformers.

Importing transformers takes seconds, so nothing here does: the swap is installed when the program
imports it.
"""

from tvai_mca.hf.install.imports import when_imported

when_imported("transformers.modeling_utils", "tvai_mca.hf.install.swap")
when_imported("peft", "tvai_mca.hf.install.adapters")

"""The rule for numerical parity, for use in your own tests. `tvai-mca check` applies it too."""

from tvai_mca.testing.parity import assert_close, assert_parity

__all__ = ["assert_close", "assert_parity"]

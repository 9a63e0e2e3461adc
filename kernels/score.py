"""The TVAI boost and the mask, for every kernel.

Scores here are q·k before scaling; the boost commutes with a positive scale. Arguments come
already broadcast, so a tile may be (rows, keys) or its transpose.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def boost(s, boosted, gains):
    return s + tl.where(boosted, gains, 0.0) * tl.abs(s)


@triton.jit
def boost_slope(s, boosted, gains):
    """The derivative of `boost` in `s`; like autograd, it takes |s| as flat at zero."""
    return 1.0 + tl.where(boosted & (s != 0), tl.where(s > 0, gains, -gains), 0.0)


@triton.jit
def mask(s, slots, start, stop):
    """Apply after `boost`, so that no gain can bring a hidden key back."""
    visible = (slots - start).to(tl.uint32) < (stop - start).to(tl.uint32)  # one comparison
    return tl.where(visible, s, float("-inf"))

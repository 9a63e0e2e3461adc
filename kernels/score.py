"""The soft cap, the TVAI boost and the mask, in that order, for every kernel.

Scores here are q·k before scaling: a gain commutes with a positive scale, and a bias is divided by
it. Arguments come already broadcast, so a tile may be (rows, keys) or its transpose.
"""

import triton
import triton.language as tl

from tvai_mca.plan import Call

LOG2_E = tl.constexpr(1.4426950408889634)


def score_arguments(call: Call) -> tuple[float, float | None]:
    """A kernel's `scale` and `cap`."""
    return call.scale, None if call.softcap is None else call.softcap / call.scale


@triton.jit
def soft_cap(s, cap):
    """cap·tanh(s / cap), or `s` if `cap` is None. `cap` is the model's, divided by the scale."""
    if cap is not None:
        x = s * (1 / cap)
        e = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
        far = tl.where(s < 0, -cap, cap) * ((1 - e) / (1 + e))
        # Near zero, 1 - e cancels. There, four terms of the series are exact to 4e-7.
        xx = x * x
        near = s * (1 + xx * (-1 / 3 + xx * (2 / 15 - xx * (17 / 315))))
        s = tl.where(xx < 1 / 16, near, far)
    return s


@triton.jit
def through_cap(ds, capped, cap):
    """Carry a gradient back through `soft_cap`, given its result."""
    if cap is not None:
        ds *= 1 - capped * capped * (1 / (cap * cap))
    return ds


@triton.jit
def boost(s, boosted, gains, biases, scale):
    """s + g·|s| + b in the boosted rows. `biases` may be None, and `scale` includes log2(e)."""
    s += tl.where(boosted, gains, 0.0) * tl.abs(s)
    if biases is not None:
        s += tl.where(boosted, LOG2_E / scale, 0.0) * biases
    return s


@triton.jit
def boost_slope(s, boosted, gains):
    """The derivative of `boost` in `s`; like autograd, it takes |s| as flat at zero."""
    return 1.0 + tl.where(boosted & (s != 0), tl.where(s > 0, gains, -gains), 0.0)


@triton.jit
def mask_other_branch(s, slots, stop, fork):
    return tl.where((slots < fork) | ((stop - slots) & 1 == 1), s, float("-inf"))


@triton.jit
def mask(s, slots, start, stop):
    """Apply after `boost`, so that no gain can bring a hidden key back."""
    visible = (slots - start).to(tl.uint32) < (stop - start).to(tl.uint32)  # one comparison
    return tl.where(visible, s, float("-inf"))

"""Any entry of the tile table gives the right result."""

import pytest
import torch

from tests.support.devices import DEVICE, needs_triton
from tests.support.parity import assert_parity, make_qkv, randn, two_segments

pytestmark = needs_triton


@pytest.fixture
def tma(monkeypatch):
    """Turn TMA on, and count the descriptors that are made."""
    from tvai_mca.kernels import configs, forward

    kind = configs.gpu(torch.device(DEVICE)).kind.replace("interpreter", "sm90")
    if kind != "sm90":
        pytest.skip("TMA is offered on sm_90")
    key, made, describe = "sm90 forward 128", [], forward.describe
    monkeypatch.setattr(forward, "describe", lambda *args: made.append(args) or describe(*args))
    before = configs.TABLE[key]
    configs.set_tiles(key, before._replace(tma=True))
    yield made
    configs.set_tiles(key, before)


@pytest.mark.parametrize("dim", [72, 128])
def test_tma_loads(tma, dim):
    key_mask = (torch.arange(203, device=DEVICE) >= 5).expand(2, -1)
    qkv = make_qkv(150, 203, batch=2, heads=(4, 2), dim=dim, dtype=torch.bfloat16)
    assert_parity("triton", *qkv, *two_segments(203, 2, key_mask=key_mask))
    assert len(tma) == 2


def test_tma_gives_way_where_it_cannot_load(tma):
    q, k, v = make_qkv(40, 40, dim=128, dtype=torch.float16)
    backwards = torch.arange(40, device=DEVICE).flip(0)[None]
    assert_parity("triton", q, k, v, *two_segments(40, positions=backwards))
    assert_parity("triton", q, k, randn(1, 1, 40, 129, dtype=torch.float16)[..., 1:])
    assert not tma

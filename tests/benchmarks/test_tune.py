"""Which candidate the tuner keeps. The clock and the compiler are scripted; the parity is real."""

import io
import json

import pytest
import torch

from tests.support.devices import DEVICE, needs_triton
from tvai_mca.testing.problems import Shape

pytestmark = needs_triton
pytest.importorskip("triton")

from tvai_mca.benchmarks import candidates, tune  # noqa: E402
from tvai_mca.benchmarks.candidates import Candidate, Compiled  # noqa: E402
from tvai_mca.kernels import configs, tiles  # noqa: E402
from tvai_mca.kernels.tiles import Tiles  # noqa: E402

CARD = configs.gpu(torch.device(DEVICE))
KEY = CARD.key("decode", 64)


def tuner():
    return tune.Tuner(torch.device(DEVICE), torch.float16, [Shape(1, 2, 1, 64, 40)], io.StringIO())


@pytest.fixture
def script(monkeypatch, tuned_folder):
    """Give each candidate a compiler's report and a time. The shipped tiles take 1."""

    def write(outcomes):
        outcomes = {tiles.SHIPPED[KEY]: (Compiled(), 1.0)} | outcomes
        monkeypatch.setitem(candidates.TILES, "decode", [own[:4] for own in outcomes])
        monkeypatch.setattr(tune, "compile_apart", lambda own, *_: outcomes[own.tiles][0])
        monkeypatch.setattr(
            tune.Tuner, "_seconds", lambda *_: outcomes[configs.tiles_of(CARD, KEY)][1]
        )

    return write


def test_the_fastest_that_fits_and_passes_is_kept_even_if_it_spills(script):
    script(
        {
            Tiles(16, 256, 4, 2): (Compiled(shared_bytes=2**20), 0.1),
            Tiles(16, 128, 4, 4): (Compiled(error="abort"), 0.2),
            Tiles(16, 48, 4, 2): (Compiled(), 0.3),  # which cannot run
            Tiles(16, 128, 4, 2): (Compiled(spills=3), 0.4),
            Tiles(16, 32, 4, 2): (Compiled(), 0.5),
        }
    )
    own = tuner()
    assert own.run(["decode"]) == tiles.load_tuned(CARD.name) == {KEY: Tiles(16, 128, 4, 2)}
    assert own.log.getvalue().count("dropped") == 3
    script({Tiles(16, 32, 4, 2): (Compiled(), 0.1)})
    assert tuner().run(["decode"], resume=True) == {KEY: Tiles(16, 128, 4, 2)}


def test_a_gain_within_the_noise_changes_nothing(script, tmp_path):
    script({Tiles(16, 32, 4, 2): (Compiled(), 0.99)})
    winners = tuner().run(["decode"])
    tune.ship({key: own._asdict() for key, own in winners.items()}, tmp_path / "tiles.json")
    written = json.loads((tmp_path / "tiles.json").read_bytes())
    assert {key: Tiles(**fields) for key, fields in written.items()} == tiles.SHIPPED


@pytest.mark.parametrize(("winning", "first"), [((), 0), ((20, 40), 40), ((30, 40), 30)])
def test_the_vendor_starts_where_it_wins_from_there_on(monkeypatch, winning, first):
    def seconds(self, candidate, shape):
        return 0.5 if candidate.tiles.vendor_from and shape.length in winning else 1.0

    monkeypatch.setattr(tune, "_VENDOR_LENGTHS", (40, 30, 20))
    monkeypatch.setattr(tune.Tuner, "_prompt_seconds", seconds)
    key, own = CARD.key("forward", 64), tuner()
    chosen = own._with_vendor(
        Candidate(key, tiles.SHIPPED[key]._replace(vendor_from=0)), *own.shapes
    )
    assert chosen.tiles.vendor_from == first

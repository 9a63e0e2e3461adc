"""The benchmarks' own logic. Nothing here depends on a time."""

import json

import pytest
import torch

from tests.support.devices import DEVICE, needs_triton
from tvai_mca.benchmarks import cases, operator_suites, peers, report


def problem(suite, dtype=torch.float32):
    return cases.Problem(cases.Case(suite, "smolvlm", 1, 3), torch.device(DEVICE), dtype)


@pytest.mark.parametrize("suite", ["prefill", "mca", "training", "decode"])
def test_a_wrong_or_failing_peer_is_reported_and_never_timed(suite):
    def broken(_):
        raise torch.OutOfMemoryError("no room")

    plain = peers.causal(None)
    table = {"ours": peers.ours, "eager": peers.eager, "plain": plain, "broken": broken}
    contenders = {
        n: peers.Contender(f, "ours" if n == "ours" else "peer") for n, f in table.items()
    }
    case = operator_suites.run_case(problem(suite), contenders)
    assert report.speedups(case).keys() == {"eager"}
    assert "wrong output" in case["contenders"]["plain"]["error"]
    assert case["contenders"]["broken"]["error"] == "OutOfMemoryError: no room"


@needs_triton
def test_the_tuner_checks_a_candidate_and_writes_a_table_that_loads(tmp_path):
    from tvai_mca.benchmarks import tune
    from tvai_mca.kernels import configs

    key = f"{configs.gpu(torch.device(DEVICE)).kind.replace('interpreter', 'sm90')} decode 64"
    before, problems = dict(configs.TABLE), [problem("twin", torch.bfloat16)]
    assert isinstance(tune.measured_cost(key, configs.Tiles(16, 32, 4, 2), problems), float)
    assert isinstance(tune.measured_cost(key, configs.Tiles(16, 48, 4, 2), problems), str)
    tune.write_table(tmp_path / "tiles.json")
    written = json.loads((tmp_path / "tiles.json").read_text())
    assert {key: configs.Tiles(**fields) for key, fields in written.items()} == before


def test_the_performance_page_shows_the_stored_results():
    assert report.PAGE.read_text(encoding="utf-8") == report.page()

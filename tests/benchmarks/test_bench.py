"""The benchmarks' own logic. Nothing here depends on a time."""

import json

import pytest
import torch

from tests.support.devices import DEVICE
from tvai_mca.benchmarks import operator_suites, peers, report, timing
from tvai_mca.benchmarks.cases import SUITES, Case, Workload
from tvai_mca.cli import main
from tvai_mca.testing.problems import Shape

SHAPE = Shape(2, 6, 2, 16, 73)


def workload(suite, shape=SHAPE):
    return Workload(Case(suite, shape), torch.device(DEVICE), torch.float32)


@pytest.fixture(autouse=True)
def _short_bursts(monkeypatch):
    monkeypatch.setattr(timing, "_BURST_SECONDS", 0)


@pytest.mark.parametrize("suite", SUITES)
def test_a_wrong_or_failing_peer_is_reported_and_never_timed(suite):
    def broken(_):
        raise torch.OutOfMemoryError("no room")

    table = peers.contenders(suite, torch.device(DEVICE), None)
    contenders = {name: table[name] for name in ("ours", "eager")}
    contenders |= {"plain": peers.Contender(peers.causal(None)), "broken": peers.Contender(broken)}
    case = operator_suites.run_case(workload(suite), contenders, cold_bytes=10**5)
    assert report.speedups(case).keys() == {"eager"}
    assert "wrong output" in case["contenders"]["plain"]["error"]
    assert case["contenders"]["broken"]["error"] == "OutOfMemoryError: no room"


def test_decode_steps_take_the_copies_of_the_cache_in_turn():
    read, own = [], workload("decode")

    def noting(layer):
        return lambda: read.append(layer.k.data_ptr()) or peers.eager(layer)()

    contenders = {"ours": peers.Contender(noting, "ours"), "other": peers.Contender(noting)}
    operator_suites.run_case(own, contenders, cold_bytes=5 * 2 * own.k.nbytes)
    assert len(set(read)) == 5
    assert read[5:] == read[:-5]


def test_the_boosted_row_of_a_peer_copies_no_keys():
    own = workload("prefill", Shape(4, 2, 2, 64, 300))
    out = torch.empty_like(own.q)
    contender = peers.with_last_row(lambda _: lambda: out)
    job = contender.prepare(contender.arrange(own))
    job()
    assert timing.peak_bytes(job, own.device) < own.k.nbytes / 4


def test_bench_on_a_given_shape_writes_resumes_and_refuses_another_setup(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    command = f"bench --quick --heads 4 --head-dim 16 --peers eager --output {tmp_path} --json"

    def bench(more):
        status = main([*command.split(), *more.split()])
        out, table = capsys.readouterr()
        return json.loads(out) if status == 0 else table

    twin, prefill = bench("--length 30 --suites twin prefill")
    (case,) = twin["cases"].values()
    assert case["contenders"].keys() == {"ours", "eager", "sdpa + eager"}
    assert case["work"] == {"bytes": 2 * 4 * 16 * (30 + 8) * (4 if DEVICE == "cpu" else 2)}
    (more,) = bench("--length 30 40 --suites twin --resume")
    assert list(more["cases"]) == ["1×30, 4/4 heads of 16", "1×40, 4/4 heads of 16"]
    assert case in more["cases"].values()
    assert report.load(tmp_path) == {twin["device"]: {"twin": more, "prefill": prefill}}
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".png"]
    assert "other dtype" in bench("--length 30 --suites twin --resume --dtype float16")


def test_a_file_of_one_suite_opens(tmp_path):
    device, suites = next(own for own in report.load(report.RESULTS).items() if "twin" in own[1])
    lone = {key: value for key, value in suites["twin"].items() if key != "backend"}
    (tmp_path / "cpu-twin.json").write_text(json.dumps(lone))
    assert report.summary(suites["twin"]) in report.sections(report.load(tmp_path)[device], "")[-1]


def test_the_performance_page_shows_the_stored_results():
    assert report.PAGE.read_text(encoding="utf-8") == report.page()

"""The parity rule, and `tvai-mca check`."""

import json

import pytest
import torch

from tests.support.devices import DEVICE, each_backend, each_dtype, needs_triton
from tests.support.parity import learned, make_qkv, tensor, two_segments
from tvai_mca import __version__, ops, testing
from tvai_mca.cli import main
from tvai_mca.testing import problems
from tvai_mca.testing.problems import FEATURES, PASSES, Problem, Shape

SMALL = ["--batch", "3", "--heads", "6", "--kv-heads", "2", "--head-dim", "24", "--length", "77"]


@pytest.fixture
def spoil(monkeypatch):
    """Pass every call through a function on its way to the backend."""

    def install(change):
        for name in ("attend", "attend_with_lse"):
            stock = getattr(ops, name)
            monkeypatch.setattr(ops, name, lambda c, b, stock=stock: stock(change(c), b))

    return install


@each_dtype
@pytest.mark.parametrize("size", [1, 1e-3])
def test_the_rule_follows_the_size_of_the_values(spoil, dtype, size):
    (q, k, v), arguments = make_qkv(40, 40, dtype=dtype), two_segments(40)
    testing.assert_parity(q, k, v * size, *arguments, grad=True)
    spoil(lambda call: call._replace(gains=call.gains * 0.8))
    with pytest.raises(AssertionError, match="output: error"):
        testing.assert_parity(q, k, v * size, *arguments)


@each_dtype
@pytest.mark.parametrize("name", ["gains", "biases"])
def test_the_rule_holds_a_tables_gradient(spoil, dtype, name):
    def steeper(call):
        table = getattr(call, name)
        return call._replace(**{name: table.detach() + 1.2 * (table - table.detach())})

    qkv, (layout, _) = make_qkv(40, 40, dtype=dtype), two_segments(40, boost_from=tensor([0]))
    spoil(steeper)
    with pytest.raises(AssertionError, match=rf"^d{name}: error[^;]*$"):
        testing.assert_parity(*qkv, layout, **learned(1, 2, 2), grad=True)


def test_only_minus_infinity_matches_minus_infinity():
    exact = torch.tensor([1.0, -torch.inf], dtype=torch.float64)
    testing.assert_close(exact.float(), exact)
    for wrong in ([1.0, -3e38], [-torch.inf, -torch.inf], [1.1, -torch.inf], [1.0, torch.inf]):
        with pytest.raises(AssertionError):
            testing.assert_close(torch.tensor(wrong), exact)


def test_the_rule_by_hand():
    exact = torch.tensor([4.0, 0.0], dtype=torch.float64)
    testing.assert_close(torch.tensor([4.0, 3.9e-5]), exact)
    eager = torch.tensor([4.0, 2**-7]).bfloat16()
    testing.assert_close(torch.tensor([4.0, 2**-5]).bfloat16(), exact, eager)
    for wrong in ([4.0, 4.1e-5], [4.0, torch.nan], [4.0]):
        with pytest.raises(AssertionError):
            testing.assert_close(torch.tensor(wrong), exact)
    with pytest.raises(AssertionError):
        testing.assert_close(torch.tensor([4.0, 2**-5 + 2**-12]).bfloat16(), exact, eager)


@each_backend
@pytest.mark.parametrize("kind", PASSES)
def test_a_problem_with_every_feature(backend, kind):
    problem = Problem(kind, FEATURES, Shape(3, 2, 1, 16, 50), torch.device(DEVICE), torch.float16)
    parities = problem.check(backend)
    assert len(parities) == {"training": 7, "prefill": 2}.get(kind, 1)
    assert all(parity.passed and parity.error > 0 for parity in parities), parities


@pytest.mark.parametrize("length", [1, 2, 3, 7, 77])
def test_check_passes_at_any_length(capsys, length):
    assert main(["check", *SMALL, "--length", str(length), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["passed"], report["versions"]["tvai-mca"]) == (True, __version__)
    results = {row["result"] for row in report["cases"]}
    assert results == {"output", "lse", "dq", "dk", "dv", "dgains", "dbiases"}
    for row in report["cases"]:
        assert row["error"] <= row["allowed"]
        assert tuple(row["shape"].values()) == (3, 6, 2, 24, length)


@needs_triton
def test_check_on_the_kernels(capsys, tmp_path):
    arguments = "--heads 2 --head-dim 16 --length 40 --dtype bf16 --backend triton --json"
    assert main(["check", *arguments.split(), str(tmp_path / "check.json")]) == 0
    assert "bfloat16 on the triton backend" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "check.json").read_bytes())["cases"]) == 20


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        (lambda call: call._replace(gains=None), 10),
        (lambda call: call._replace(biases=None if call.biases is None else -call.biases), 4),
        (lambda call: call._replace(sin=None if call.sin is None else -call.sin), 2),
        (lambda call: call._replace(plan=call.plan._replace(forks=None)), 2),
        (lambda call: call._replace(v=call.v * torch.nan), 10),
        (lambda call: 1 / 0, 10),
    ],
    ids=["boost", "biases", "rope", "fork", "nan", "crash"],
)
def test_check_fails_in_the_cases_that_a_fault_touches(capsys, monkeypatch, spoil, change, missed):
    monkeypatch.setattr(problems, "_MOST_SCORES", 5000)  # so that it holds five rows
    spoil(change)
    assert main(["check", *SMALL, "--dtype", "float32", "--backend", "torch", "--json"]) == 1
    out, table = capsys.readouterr()
    assert len({row["case"] for row in json.loads(out)["cases"] if not row["passed"]}) == missed
    assert "FAILED" in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check --heads 3 --kv-heads 2", "--kv-heads"),
        ("check --device cuda:99", "--device"),
        ("check --model any --length 5", "--model"),
        ("bench --peers nobody", "--peers"),
        ("bench --suites generate --heads 4", "a model has its own"),
        ("bench --resume", "--output"),
    ],
)
def test_a_bad_option_gets_one_line(capsys, arguments, message):
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"tvai-mca {__version__}\n"

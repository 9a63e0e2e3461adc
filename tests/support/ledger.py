"""A pytest plug-in for `make gpu-report`: the tests that a card matters to, resumably.

Each outcome is added to the ledger as it comes, and a test that has passed is not run again.
"""

import json
from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--ledger", type=Path)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # under xdist, one process writes for all
        config.pluginmanager.register(Writer(config.getoption("ledger")))


def pytest_collection_modifyitems(config, items):
    path = Path(config.getoption("ledger"))
    rows = map(json.loads, path.read_bytes().splitlines() if path.exists() else [])
    passed = {row["test"] for row in rows if row["outcome"] == "passed"}
    ranked = [(worth(item), item) for item in items if item.nodeid not in passed]
    items[:] = [item for rank, item in sorted(ranked, key=lambda pair: -pair[0]) if rank]


def worth(item):
    """2 for a test that only a GPU can run, 1 for another that runs the kernels, else 0."""
    reasons = [mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif")]
    backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
    if backend == "torch" or "test_compilation" in item.nodeid:
        return 0
    return 2 if any("GPU" in reason for reason in reasons) else int("needs triton" in reasons)


def pytest_sessionfinish(session, exitstatus):
    if exitstatus == 5:  # nothing was left to run
        session.exitstatus = 0


class Writer:
    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            why = (crash.message if crash else report.longreprtext).partition("\n")[0][:200]
            with self.path.open("a", encoding="utf-8") as file:
                row = {"test": report.nodeid, "outcome": report.outcome, "why": why}
                file.write(json.dumps(row) + "\n")

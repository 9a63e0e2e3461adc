"""The stages of `make gpu-report`, with small programs in their place."""

import json
import subprocess
import sys
import time

import pytest

from tvai_mca.benchmarks import gpu_report
from tvai_mca.benchmarks.gpu_report import Stage

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="stops process groups")


def stage(name, code):
    return Stage([sys.executable, "-c", f"print('ran {name}', flush=True); {code}"], 1, {})


def test_a_stage_that_fails_or_hangs_loses_no_other_and_the_next_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_report, "_OVERHEAD_SECONDS", 1)
    codes = {"fails": "1 / 0", "hangs": "import time; time.sleep(600)", "works": ""}
    todo = {name: stage(name, code) for name, code in codes.items()}
    states = gpu_report.run(tmp_path, "a card", todo, time.monotonic() + 4)
    assert states == {"fails": "failed", "hangs": "cut short", "works": "done"}
    assert "| hangs | cut short |" in (tmp_path / "report.md").read_text()

    mended = {name: stage(name, "") for name in codes}
    assert gpu_report.run(tmp_path, "a card", mended, time.monotonic() - 1) == states
    with pytest.raises(ValueError, match="a report from a card"):
        gpu_report.run(tmp_path, "another", mended, time.monotonic() + 60)
    assert set(gpu_report.run(tmp_path, "a card", mended, time.monotonic() + 60).values()) == {
        "done"
    }
    log = (tmp_path / "log.txt").read_text()
    assert (log.count("ran fails"), log.count("ran works")) == (2, 1)


def test_the_ledger_puts_gpu_tests_first_and_repeats_none_that_passed(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import pytest\n"
        "def test_without_kernels(): pass\n"
        "@pytest.mark.skipif(False, reason='needs triton')\n"
        "def test_kernel(): pass\n"
        "@pytest.mark.skipif(False, reason='needs a GPU')\n"
        "def test_card(): raise ValueError('too hot')\n"
    )
    ledger = tmp_path / "tests.jsonl"
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.ledger", f"--ledger={ledger}"]
    for _ in range(2):
        subprocess.run([*command, tmp_path], cwd=gpu_report.ROOT, capture_output=True)
    ran = [json.loads(line)["test"].split("::")[1] for line in ledger.read_text().splitlines()]
    assert ran == ["test_card", "test_kernel", "test_card"]
    page = gpu_report.page(tmp_path, "a card", {})
    assert "1 passed, 1 failed, 0 skipped" in page
    assert "test_card`: ValueError: too hot" in page

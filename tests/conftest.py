"""Without a GPU, the kernels run in Triton's interpreter, with every access bounds-checked."""

import gc
import importlib.util
import os
import random

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # one core for each worker, and for what it starts
    os.environ["OMP_NUM_THREADS"] = "1"

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is first imported
    if importlib.util.find_spec("triton"):
        from tests.support.bounds import check_bounds

        check_bounds()

os.environ["TVAI_MCA_CACHE"] = os.devnull  # no tuned tiles of this user's
torch.backends.cudnn.allow_tf32 = False  # in the towers' convolutions

collect_ignore = ["vllm"]  # for `make test-vllm`


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=40, help="the cases that each property draws")


def pytest_configure(config):
    if not config.getoption("numprocesses", None):  # workers would wait while it loads transformers
        config.pluginmanager.import_plugin("tests.support.commands")


def pytest_collection_finish():
    gc.freeze()  # or the collector keeps walking all that torch and transformers have imported
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton 3.9 reports its frozen objects as leaks


def pytest_generate_tests(metafunc):
    if "rng" in metafunc.fixturenames:
        metafunc.parametrize("rng", range(metafunc.config.getoption("draws")), indirect=True)


@pytest.fixture
def rng(request):
    """A seeded generator, so that every machine draws the same cases."""
    return random.Random(request.param)


@pytest.fixture
def tuned_folder(tmp_path, monkeypatch):
    """An empty folder for tuned tiles, which the kernels read afresh."""
    from tvai_mca.kernels import configs

    def forget():
        configs._tuned.cache_clear()
        configs._specify.cache_clear()

    monkeypatch.setenv("TVAI_MCA_CACHE", str(tmp_path / "tuned"))
    forget()
    yield tmp_path / "tuned"
    forget()

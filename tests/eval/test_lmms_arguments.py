"""What the lmms-eval model makes of its arguments, with stand-ins for lmms-eval and the weights."""

import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tvai_mca.eval import assistant
from tvai_mca.hf import config


@pytest.fixture
def make(monkeypatch):
    monkeypatch.setitem(sys.modules, "lmms_eval.api.model", SimpleNamespace(lmms=object))
    monkeypatch.setitem(sys.modules, "lmms_eval.protocol", mock.Mock())
    monkeypatch.setattr(assistant, "Assistant", mock.Mock())
    monkeypatch.setattr(config, "configure", mock.Mock())
    return runpy.run_module("tvai_mca.eval.lmms_model")["TvaiModel"]


def test_the_device_is_honoured(make):
    assert make("name", device="cuda:1").device == torch.device("cuda:1")
    assistant.Assistant.assert_called_once_with("name", "auto", torch.device("cuda:1"), False)


@pytest.mark.parametrize(
    ("size", "most", "expected"), [("4", None, 4), ("4", 2, 2), ("auto", 3, 3), ("auto:2", None, 8)]
)
def test_batch_sizes_are_honoured_and_are_no_settings(make, size, most, expected):
    model = make("name", batch_size=size, max_batch_size=most, alpha=1)
    assert model.batch_size == expected
    config.configure.assert_called_once_with(model.assistant.model, alpha=1)


@pytest.mark.parametrize("layers", ["5:7", "[5, 6]", '"5,6"'])
def test_layers(make, layers):
    make("name", text_layers=layers)
    assert tuple(config.configure.call_args.kwargs["text_layers"]) == (5, 6)


def test_a_tasks_options_are_honoured_or_refused(make):
    model = make("name")
    model.rank, model.task_dict = 0, {"task": {"test": [None]}}
    model.assistant.decode.return_value = ["A.\n\nB. USER: C."]

    def answer(**options):
        request = SimpleNamespace(args=("", lambda document: [], options, 0, "task", "test"))
        return model.generate_until([request])

    assert answer(until=["\n\n", " USER:"], repetition_penalty=1.2) == ["A.\n\nB."]
    assert model.assistant.generate.call_args.kwargs == {"repetition_penalty": 1.2}
    with pytest.raises(ValueError, match="greedily"):
        answer(do_sample=True)

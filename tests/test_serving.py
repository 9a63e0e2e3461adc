"""The parts of the vLLM plug-in that need no vLLM. tests/vllm has those that need an engine."""

import importlib.metadata
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from tvai_mca import Settings
from tvai_mca.benchmarks import serving
from tvai_mca.benchmarks.tiny_models import make_config
from tvai_mca.cli import main
from tvai_mca.method.instruction import Template
from tvai_mca.vllm import engine_options
from tvai_mca.vllm.batch import Seats, Work
from tvai_mca.vllm.service import Service, checked


def service(family="llava", **settings):
    return Service(make_config(family), Settings(**settings), Template([], []))


def request(length, *images, **arguments):
    places = (SimpleNamespace(offset=first, length=16, is_embed=None) for first in images)
    return SimpleNamespace(
        prompt_token_ids=[5] * length,
        mm_features=[SimpleNamespace(mm_position=place) for place in places],
        sampling_params=SimpleNamespace(extra_args={f"tvai_{k}": x for k, x in arguments.items()}),
    )


def test_a_request_changes_what_it_names():
    server = service(alpha=0.3, beta=0.4, positions="manhattan", backend="torch")
    assert server.settings_for({"other": [{}]}) == server.settings_for(None) == server.settings
    own = server.settings_for({"tvai_beta": 1, "tvai_text_layers": "0:2", "tvai_image_layers": [2]})
    assert (own.alpha, own.beta, own.text_layers, own.image_layers) == (0.3, 1, (0, 1), (2,))
    plain = checked({"tvai_text_layers": np.arange(2), "tvai_alpha": np.float32(1), "other": 2})
    assert json.dumps(plain) == '{"tvai_text_layers": [0, 1], "tvai_alpha": 1.0, "other": 2}'
    own = server.settings_for({"tvai_gamma": 2, "tvai_preset": "generic"})
    assert (own.alpha, own.gamma, own.positions, own.backend) == (0.2, 2, "manhattan", "torch")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"preset": __file__}, "tvai_preset must be one of"),
        ({"preset": ["off"]}, "tvai_preset must be one of"),
        ({"preset": "smolvlm-256m"}, "a table for 30 layers"),
        ({"preset": "pai"}, "only against the plain model"),
        ({"gains": [1]}, "cannot set tvai_gains"),
        ({"alpha": float("nan")}, "tvai_alpha must be a finite number"),
        ({"beta": "0.5"}, "tvai_beta must be a finite number"),
        ({"gamma": -1e30}, "tvai_gamma must be at most 100"),
        ({"instruction_start": 10**30}, "tvai_instruction_start must be at most"),
        ({"image_layers": [10**30]}, "tvai_image_layers must be at most"),
        ({"cutoff": 2}, "between 0 and 1"),
        ({"text_layers": [[1]]}, "tvai_text_layers takes integers"),
        ({"gamma": 2}, "a prompt that ends with text"),
    ],
    ids=str,
)
def test_a_bad_request_is_a_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        service().read(request(20, 4, **arguments))


@pytest.mark.parametrize(
    ("server", "cuts"),
    [
        (service(), [2, 3, 18, 19, 30, 50]),
        (service(positions="manhattan"), [2, 2, 18, 18, 18, 50]),
        (service("gemma3"), [2, 2, 2, 2, 2, 50]),
    ],
    ids=["raster", "mca", "blocks"],
)
def test_a_chunk_never_ends_among_tokens_that_see_later_ones(server, cuts):
    prompt = server.read(request(40, 2, 18))
    assert [prompt.last_cut(end) for end in (2, 3, 18, 19, 30, 50)] == cuts


def test_a_step_by_hand():
    """A chunk that ends its prompt with contrast, a boosted decode step, and a contrasted one."""
    server = service(alpha=1, text_layers=[0])
    seats = Seats(server, [None, 3], range(2), (4, 2000), 8, torch.device("cpu"))
    for seat, own in enumerate([request(3, gamma=2), request(4), request(5, gamma=2)], start=1):
        seats.admit(seat, server.read(own))
    work = Work(*np.array([[3, 2, 1], [3, 900, 4], [2, 1, 1]]), np.array([True, False, False]))
    step = seats.step(work, torch.empty(0))

    assert seats.count_twins(work) == 2
    assert (step.pages.entries.tolist(), step.pages.starts.tolist()) == ([2, 1, 3], [0, 1, 3, 6])
    assert step.pages[3:] == (2, 3, 901)
    assert step.plans[None].query_order.tolist() == [[2, 3, 4, 0, 1, 5]]
    assert step.plans[None].rows.tolist() == [[[0] * 6, [901, 7, 8, 4, 5, 6], [1, 0, 1, 0, 0, 1]]]
    assert step.plans[3].rows[0, 0].tolist() == [898, 2, 2, 1, 2, 2]
    assert (step.columns.tolist(), step.twinned.tolist()) == ([3, 4, 900, 6, 7, 5], [3, 1])
    assert step.contrasts.tolist() == [[2, 0], [4, 5], [1, 3]]


def test_a_step_does_not_wait_for_the_device():
    """Nothing can be read from the meta device."""
    server = service(gamma=2, positions="manhattan")
    seats = Seats(server, [None], range(2), (2, 64), 40, torch.device("meta"))
    seats.admit(1, server.read(request(20, 2)))
    work = Work(*np.array([[1], [0], [20]]), np.array([True]))
    assert seats.step(work, torch.empty(0)).plans[None].rows.shape == (1, 3, 21)


def test_contrast_reads_the_prompt_once():
    counts = serving.count(transformers.LlavaConfig(), prompt=33, new=3)
    slot = 2 * 2 * 32 * 4096
    assert counts["table"] == {"slots": 48, "bytes": slot * (34 + 35)}
    assert counts["contrast"] == {"slots": 48, "bytes": slot * (36 + 38)}
    assert counts["two paired requests"] == {"slots": 64, "bytes": 2 * slot * (34 + 35)}


def test_another_release_of_vllm_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.37.1")
    with pytest.raises(ImportError, match=r"serves with vLLM 0\.36, and found 0\.37\.1"):
        engine_options()
    assert main(["serve", "model", "--port", "1"]) == 1
    assert capsys.readouterr().err.endswith("pip install '.[vllm]'\n")


def test_only_serve_passes_unknown_options_on(capsys):
    with pytest.raises(SystemExit):
        main(["describe", "--port=1"])
    assert "unrecognized arguments: --port=1" in capsys.readouterr().err

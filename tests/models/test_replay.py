"""`generate` replays its steps from a CUDA graph, wherever that changes nothing but the speed."""

import concurrent.futures
import functools
import threading

import pytest
import torch

from tests.support import graphs as imitation
from tests.support.devices import DEVICE, needs_gpu, needs_triton
from tests.support.models import (
    BOOST,
    PAI,
    SUPPORTED,
    TVAI,
    VCD,
    WORDS_ONLY,
    assert_close,
    assert_same,
    cache_of,
    continued,
    generate,
    ours,
    per_token,
    with_mca,
    with_tables,
)
from tvai_mca import lens, ops
from tvai_mca.benchmarks.tiny_models import make_batch, padded_batch
from tvai_mca.hf.compat import CACHE
from tvai_mca.hf.decoding import graphs

pytestmark = needs_triton
# The torch backend remembers what a plan's tensors held.
BACKEND = "triton" if DEVICE == "cuda" else "reference"
KINDS = ("llava", "qwen3_vl", "gemma4", "llama4", "qwen3_5", "lfm2_vl", "instructblip")
LONG = {"min_new_tokens": 12, "new_tokens": 12, **WORDS_ONLY}


@pytest.fixture
def replays(monkeypatch):
    """For each graph that was captured, the number of its replays."""
    counts, capture = [], graphs.capture
    if DEVICE != "cuda":
        in_main = lambda _: threading.current_thread() is threading.main_thread()  # noqa: E731
        monkeypatch.setattr(graphs, "may_capture", in_main)
        monkeypatch.setattr(graphs, "rehearse", imitation.rehearse)
        monkeypatch.setattr(ops, "attend", imitation.as_kernel(ops.attend))
        capture = imitation.capture

    def counted(job, device):
        replay = capture(job, device)
        counts.append(0)

        def run():
            counts[-1] += 1
            return replay()

        return run

    monkeypatch.setattr(graphs, "capture", counted)
    return counts


def assert_same_as_uncaptured(model, batch, **options):
    outputs = []
    for disable in (False, True):
        torch.manual_seed(0)
        outputs.append(generate(model, batch, **LONG | options | {"disable_compile": disable}))
    assert_same(*outputs)
    return outputs


@pytest.mark.parametrize("family", SUPPORTED)
def test_every_family(replays, family):
    assert_same_as_uncaptured(ours(family, TVAI, BACKEND), padded_batch(family))
    assert replays or family not in KINDS  # some others' experts wait for the device


@pytest.mark.parametrize(
    "method",
    [BOOST, with_mca(with_tables(TVAI)), PAI, VCD],
    ids=["boost", "mca-tables", "pai", "vcd"],
)
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"num_beams": 3}], ids=["greedy", "sampling", "beams"]
)
def test_methods_and_ways_to_decode(replays, method, options):
    assert_same_as_uncaptured(ours("llava", method, BACKEND), padded_batch("llava"), **options)
    assert replays == [9]


def test_beam_search_replaces_recurrent_states(replays):
    model = ours("lfm2_vl", TVAI, BACKEND)
    assert_same_as_uncaptured(model, padded_batch("lfm2_vl"), num_beams=2)
    assert not replays


def test_a_window_moves_the_buffers_between_graphs(replays):
    model = ours("gemma3", TVAI, BACKEND)
    assert_same_as_uncaptured(model, padded_batch("gemma3"), new_tokens=50, min_new_tokens=50)
    assert len(replays) > 1


def test_each_step_keeps_its_own_hidden_states(replays):
    model, batch = ours("llava", TVAI, BACKEND), make_batch("llava", "3I4")
    outputs = assert_same_as_uncaptured(model, batch, output_hidden_states=True)
    assert_close(*(output.hidden_states for output in outputs))
    assert replays == [9]


@pytest.mark.parametrize("method", [BOOST, TVAI], ids=["boost", "contrast"])
def test_a_second_turn_equals_a_fresh_run(replays, method):
    model, batch = ours("llava", method, BACKEND), make_batch("llava", "3I4")
    with torch.inference_mode():
        first = generate(model, batch, **LONG)
    batch = per_token(continued(batch, first.sequences, [5, 6]))
    pixels = {"pixel_values": make_batch("llava", "3I4")["pixel_values"]}
    fresh = generate(model, batch | pixels, **LONG | {"disable_compile": True})
    assert_same(generate(model, batch, **LONG, **{CACHE: cache_of(first)}), fresh)
    assert replays == [9, 9]


def test_short_answers_are_not_captured(replays):
    generate(ours("llava", TVAI, BACKEND), make_batch("llava", "3I4"), 6)
    assert not replays


@pytest.mark.parametrize("how", ["hook", "global hook", "patch", "subclass"])
def test_a_users_python_runs_at_every_step(replays, how, request):
    model, calls = ours("llava", TVAI, BACKEND), []
    mlp = model.model.language_model.layers[1].mlp
    stock = mlp.forward

    def note(module, *_):
        calls.extend([module] * (module is mlp))

    class Noting(type(mlp)):
        @torch.no_grad()
        def forward(self, x):
            return note(self) or stock(x)

    if how == "hook":
        mlp.register_forward_hook(note)
    elif how == "global hook":
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(note).remove)
    elif how == "patch":
        mlp.forward = functools.wraps(stock)(lambda x: note(mlp) or stock(x))
    else:
        mlp.__class__ = Noting
    generate(model, make_batch("llava", "3I4"), **LONG)
    assert len(calls) == 12
    assert not replays


def test_the_lens_sees_every_step(replays):
    model = ours("llava")
    with lens.record(model):
        generate(model, make_batch("llava", "3I4"), **LONG)
    assert not replays


def test_a_hook_on_the_tower_is_no_obstacle(replays):
    model = ours("llava", TVAI, BACKEND)
    model.model.vision_tower.register_forward_hook(lambda *_: None)
    generate(model, make_batch("llava", "3I4"), **LONG)
    assert replays == [9]


def test_nothing_is_captured_beside_another_call(replays):
    model, batch = ours("llava", TVAI, BACKEND), make_batch("llava", "3I4")
    started, finished = threading.Event(), threading.Event()

    def wait(ids, scores):
        started.set()
        assert finished.wait(120)
        return scores

    with concurrent.futures.ThreadPoolExecutor() as pool:
        other = pool.submit(generate, model, batch, **LONG, logits_processor=[wait])
        assert started.wait(120)
        output = generate(model, batch, **LONG)
        finished.set()
        assert_same(other.result(), output)
    assert not replays


def test_a_step_that_waits_for_the_gpu_is_not_captured(replays):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = ours("llava", TVAI, BACKEND, rope_parameters=rope)
    assert_same_as_uncaptured(model, padded_batch("llava"))
    assert not replays


@needs_gpu
def test_graphs_reuse_their_memory(replays):
    model, batch, reserved = ours("llava"), padded_batch("llava"), []
    for _ in range(8):
        generate(model, batch, **LONG)
        reserved.append(torch.cuda.memory_reserved())
    assert replays == [9] * 8
    assert reserved[-1] == reserved[2]
    assert torch.cuda.get_sync_debug_mode() == 0

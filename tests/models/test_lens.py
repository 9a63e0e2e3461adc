"""The lens against sums of the two-pass method's n×n weights."""

import unittest.mock

import pytest
import torch
import transformers

from tests.support.devices import each_backend
from tests.support.models import BOOST, OFF, TVAI, assert_same, generate, oracle, ours, with_mca
from tvai_mca import lens
from tvai_mca.benchmarks.tiny_models import DEPTH, IMAGE, make_batch
from tvai_mca.benchmarks.two_pass import TwoPass


@each_backend
@pytest.mark.parametrize(
    ("family", "method", "prompt"),
    [
        ("llava", OFF, "3I4"),
        ("llava", BOOST, "9" * 8 + "I4"),
        ("llava", with_mca(TVAI), "9" * 8 + "I4"),
        ("paligemma", TVAI, "3I4"),
    ],
    ids=["off", "boost", "mca", "prefix"],
)
def test_ratios(backend, family, method, prompt):
    model, batch = ours(family, method, backend), make_batch(family, prompt, "2I1")
    with lens.record(model) as ratios:
        output = generate(model, batch, 3)
    assert_same(output, generate(ours(family, method), batch, 3))

    two, length = TwoPass(oracle(family), batch, method), batch["input_ids"].shape[1]
    two.weights = []
    for step in range(3):
        two(output.sequences[:, : length + step])
    weights = torch.stack([w[:, :, -1, :length] for w in two.weights]).unflatten(0, (3, DEPTH))
    sink = batch["attention_mask"].cumsum(dim=1) == 1
    for actual, keys in ((ratios.tar, two.text), (ratios.var, two.image), (ratios.sink, sink)):
        expected = torch.einsum("tlbhk,bk->btlh", weights, keys.float())
        torch.testing.assert_close(actual, expected.cpu(), atol=1e-5, rtol=0)


@each_backend
@pytest.mark.parametrize("method", [OFF, with_mca(BOOST)], ids=["raster", "mca"])
def test_flow(backend, method):
    batch = make_batch("llava", "3I9I9", "2I4")
    actual = lens.flow(ours("llava", method, backend), **batch)
    two = TwoPass(oracle("llava"), batch, method)
    two.weights = []
    with torch.no_grad():
        two.forward(method)
    for row, image in enumerate(batch["input_ids"] == IMAGE):
        asks = two.text[row] & (image.cumsum(dim=0) > 0)
        expected = torch.stack(two.weights)[:, row][:, :, asks][..., image].mean(dim=(1, 2))
        torch.testing.assert_close(actual[row], expected.cpu(), atol=1e-5, rtol=0)


@each_backend
def test_gaze(backend):
    method, batch, count = with_mca(BOOST), make_batch("llava", "3I2I4", "2I1"), 18
    length, spans = batch["input_ids"].shape[1], [range(count), range(2, 4)]
    answer = torch.arange(5, 4 + count).expand(2, -1).to(batch["input_ids"])
    ids = torch.cat([batch["input_ids"], answer], dim=1)
    mask = torch.cat([batch["attention_mask"], torch.ones_like(answer)], dim=1)
    whole, model = (
        batch | {"input_ids": ids, "attention_mask": mask},
        ours("llava", method, backend),
    )
    actual = lens.gaze(model, spans, boost_from=length - 1, **whole)

    two = TwoPass(oracle("llava"), batch, method)
    two.weights = []
    for step in range(count):
        two(ids[:, : length + step])
    weights = torch.stack([w[:, :, -1, :length] for w in two.weights]).unflatten(0, (count, DEPTH))
    for row, image in enumerate(two.image):
        expected = [weights[span, :, row][..., image].mean(dim=(0, 2)) for span in spans]
        torch.testing.assert_close(actual[row], torch.stack(expected).cpu(), atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match=r"within range\(18\)"):
        lens.gaze(model, [range(19)], boost_from=length - 1, **whole)


def test_only_the_named_model_inside_the_block_is_recorded():
    model, batch = ours("llava"), make_batch("llava", "3I4")
    with lens.record(model) as ratios:
        generate(ours("llava"), batch, 7)
        with pytest.raises(ValueError, match="nothing is recorded"):
            _ = ratios.tar
        with pytest.raises(ValueError, match="no beam search"):
            generate(model, batch, num_beams=2)
        generate(model, batch, 2, cache_implementation="static")
        with pytest.raises(ValueError, match="one call of generate"):
            generate(model, batch)
    generate(model, batch, 4)
    assert ratios.var.shape == (1, 2, DEPTH, 2)


@pytest.mark.parametrize("embeds", [False, True], ids=["ids", "embeddings"])
def test_a_step_that_generate_takes_back_is_not_recorded(monkeypatch, embeds):
    model, batch = ours("llava"), make_batch("llava", "3I4")
    if embeds:
        batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    end = int(generate(model, batch, 3).sequences[0, -1])
    with lens.record(model) as expected:
        generate(model, batch, 9, eos_token_id=end)

    # As on MPS, check one step late whether to stop.
    check = transformers.generation.utils.DeferredStopCheck
    monkeypatch.setattr(check, "is_supported", lambda *args, **kwargs: True)
    monkeypatch.setattr(torch, "Event", lambda **_: unittest.mock.Mock())
    steps = []
    model.lm_head.register_forward_hook(lambda *_: steps.append(1))
    with lens.record(model) as actual:
        output = generate(model, batch, 9, eos_token_id=end)
    assert len(steps) == len(output.logits) + 1
    assert torch.equal(actual.var, expected.var)

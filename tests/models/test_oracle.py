"""The tiny models and the two-pass oracle, against stock transformers alone."""

import dataclasses
import functools

import pytest
import torch

from tvai_mca.benchmarks import two_pass
from tvai_mca.benchmarks.tiny_configs import ALL_FAMILIES, OLDER_NAMES
from tvai_mca.benchmarks.tiny_models import (
    CLOSE,
    DEPTH,
    DEVICE,
    FAMILIES,
    IMAGE,
    OPEN,
    PAD,
    VIDEO,
    make_model,
    padded_batch,
)
from tvai_mca.benchmarks.two_pass import Method, TwoPass

BOOST = Method(alpha=0.9, beta=0.6, text_layers=(0, 1), image_layers=(1, 2))
# Longer than any window, with every token that means something in a prompt.
ANSWER = [7, IMAGE, 9, OPEN, VIDEO, CLOSE, PAD, 30, 31, 32, 33, 34]

absent = pytest.mark.skip(reason="this release of transformers lacks the model")
each_family = pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in FAMILIES else absent) for name in ALL_FAMILIES],
)


@functools.cache
def oracle(family):
    return two_pass.install(make_model(family))


def next_logits(model, batch, method):
    two = TwoPass(model, batch, method)
    two(batch["input_ids"][:, :0])
    return two.logits


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def assert_every_row_differs(actual, expected):
    assert (actual - expected).abs().amax(dim=-1).min() > 0.01


@each_family
def test_with_everything_off_it_equals_eager_generate(family):
    batch = padded_batch(family)
    length = batch["input_ids"].shape[1]
    output = make_model(family).generate(
        **batch,
        max_new_tokens=len(ANSWER),
        prefix_allowed_tokens_fn=lambda _, ids: [ANSWER[len(ids) - length]],
        return_dict_in_generate=True,
        output_logits=True,
    )
    new = output.sequences[:, length:]
    assert new.tolist() == [ANSWER] * 2
    two = TwoPass(oracle(family), batch, Method())
    for step, expected in enumerate(output.logits):
        two(new[:, :step])
        assert_close(two.logits, expected)


@each_family
@torch.no_grad()
def test_the_side_of_the_padding_does_not_matter_to_the_longest_prompt(family):
    left, right = (make_model(family)(**padded_batch(family, s)).logits for s in ("left", "right"))
    assert right.isfinite().all()
    assert_close(right[0], left[0])


@each_family
@pytest.mark.parametrize("only", [{"beta": 0.0}, {"alpha": 0.0}], ids=["text", "image"])
def test_a_boost_changes_the_logits(family, only):
    model, batch = oracle(family), padded_batch(family)
    boosted = next_logits(model, batch, dataclasses.replace(BOOST, **only))
    assert_every_row_differs(boosted, next_logits(model, batch, Method()))


@each_family
@torch.no_grad()
def test_the_pixels_change_the_logits(family):
    model, batch = two_pass.install(make_model(family)), padded_batch(family)
    if family == "instructblip":  # transformers draws its tower and Q-Former close to zero
        for part in (model.vision_model, model.qformer, model.language_projection):
            for matrix in (p for p in part.parameters() if p.dim() > 1):
                matrix.normal_(std=0.2)
    name = "pixel_values" if "pixel_values" in batch else OLDER_NAMES[family]
    other = batch | {name: -batch[name]}
    assert_every_row_differs(*(next_logits(model, own, Method()) for own in (batch, other)))


@each_family
def test_beams_follow_their_own_caches(family):
    model, batch = oracle(family), padded_batch(family)
    method = dataclasses.replace(BOOST, gamma=1.3)
    before = torch.tensor([[5], [6], [7], [8]], device=DEVICE)
    after = torch.tensor([[6, 9], [5, 9], [8, 9], [8, 10]], device=DEVICE)
    beams, alone = TwoPass(model, batch, method), TwoPass(model, batch, method)
    for ids in (before[:, :0], before, after):
        beams(ids)
    for step in range(3):
        alone(after[::2, :step])
    assert_close(beams.logits[::2], alone.logits)


def test_a_tables_gains_add_to_alpha_and_beta():
    model, batch = oracle("llava"), padded_batch("llava")
    gains = torch.zeros(DEPTH, 2, 3)
    gains[:2, :, 0], gains[1:, :, 1] = 0.5, -0.2
    split = dataclasses.replace(BOOST, alpha=0.4, beta=0.8, gains=gains)
    assert_close(next_logits(model, batch, split), next_logits(model, batch, BOOST))


@pytest.mark.parametrize("table", ["gains", "biases"])
@pytest.mark.parametrize("segment", range(3), ids=["instruction", "image", "first"])
def test_a_table_entry_moves_one_segment_of_one_head_in_the_last_row(table, segment):
    batch, entries = padded_batch("llava"), torch.zeros(DEPTH, 2, 3)
    entries[1, 1, segment] = 0.5

    def log_weights(method):
        two = TwoPass(oracle("llava"), batch, method)
        two.weights = []
        two(batch["input_ids"][:, :0])
        return torch.stack(two.weights[:2])[:, 1, :, -6:, -21:].log()  # the row "2I3", unpadded

    method = Method(instruction_start=17)
    change = log_weights(dataclasses.replace(method, **{table: entries})) - log_weights(method)
    change = (change - change[..., 1:2]).nan_to_num()  # key 1 is system prompt, in no segment
    expected = torch.zeros_like(change)
    expected[1, 1, -1, [slice(18, 21), slice(2, 18), slice(0, 1)][segment]] = 0.5
    if table == "biases":
        assert_close(change, expected)
    else:
        assert torch.equal(change > 1e-4, expected > 0)
        assert change.min() > -1e-4


def test_tables_have_the_gradient_of_finite_differences():
    model, batch = oracle("llava"), padded_batch("llava")
    torch.manual_seed(0)
    tables, direction = 0.1 * torch.randn(2, 2, DEPTH, 2, 3)

    def loss(tables):
        method = dataclasses.replace(BOOST, gains=tables[0], biases=tables[1])
        return TwoPass(model, batch, method).forward(method).logits[:, -1, 7].sum()

    (gradient,) = torch.autograd.grad(loss(tables.requires_grad_()), tables)
    slope = (loss(tables + 0.01 * direction) - loss(tables - 0.01 * direction)).item() / 0.02
    assert abs(slope) > 0.01
    assert (gradient * direction).sum().item() == pytest.approx(slope, rel=0.01)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_towers_keep_their_attention(implementation):
    config = two_pass.install(make_model("llava", implementation)).config
    assert config.vision_config._attn_implementation == implementation
    assert config.text_config._attn_implementation == two_pass.NAME

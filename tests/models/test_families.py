"""Every family, on a padded batch, against eager attention and the two-pass method."""

import pytest
import torch

import tvai_mca
from tests.support.devices import DEVICE, each_backend
from tests.support.models import (
    BOOST,
    NAME,
    OFF,
    TVAI,
    assert_matches_two_pass,
    generate,
    oracle,
    ours,
    with_mca,
)
from tvai_mca.benchmarks.tiny_models import (
    FAMILIES,
    GRID_FAMILIES,
    IMAGE,
    VIDEO,
    make_batch,
    make_model,
)
from tvai_mca.benchmarks.two_pass import TwoPass
from tvai_mca.hf import families

each_family = pytest.mark.parametrize("family", FAMILIES)


def padded_batch(family, side="left"):
    prompts = ("I7", "I3") if family == "instructblip" else ("3I2I4", "2I3")
    return make_batch(family, *prompts, side=side)


def test_every_family_has_a_tiny_model():
    assert FAMILIES.keys() == families.FAMILIES.keys()


@each_family
@pytest.mark.parametrize("side", ["left", "right"])
def test_forward_with_everything_off_equals_eager(family, side):
    batch = padded_batch(family, side)
    real = batch["attention_mask"].bool()
    with torch.no_grad():
        actual, expected = (m(**batch).logits for m in (ours(family, OFF), make_model(family)))
    torch.testing.assert_close(actual[real], expected[real], atol=1e-4, rtol=0)


@each_family
def test_generate_with_everything_off_equals_eager(family):
    batch = padded_batch(family)
    actual, expected = (generate(m, batch, 8) for m in (ours(family, OFF), make_model(family)))
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=0)


@each_family
def test_forward_boosts_the_last_token(family):
    batch = padded_batch(family)
    with torch.no_grad():
        actual = ours(family)(**batch).logits[:, -1]
        two = TwoPass(oracle(family), batch, BOOST)
        boosted, plain = (two.forward(method).logits[:, -1] for method in (BOOST, OFF))
    torch.testing.assert_close(actual, boosted, atol=1e-4, rtol=0)
    assert (boosted - plain).abs().max() > 0.01


@each_family
@each_backend
def test_contrast(family, backend):
    batch = padded_batch(family)
    output = generate(ours(family, backend=backend), batch, 12 if backend == "torch" else 3)
    assert_matches_two_pass(output, oracle(family), batch, TVAI)


@pytest.mark.parametrize("family", GRID_FAMILIES)
@each_backend
def test_contrast_with_mca(family, backend):
    batch, method = padded_batch(family), with_mca(TVAI, family)
    output = generate(ours(family, method, backend), batch, 12 if backend == "torch" else 3)
    assert_matches_two_pass(output, oracle(family), batch, method)


@each_family
@pytest.mark.parametrize("method", [BOOST, TVAI], ids=["boost", "contrast"])
def test_static_cache(family, method):
    batch = padded_batch(family)
    output = generate(ours(family, method), batch, 12, cache_implementation="static")
    assert_matches_two_pass(output, oracle(family), batch, method)


@pytest.mark.parametrize("family", ["llava", "gemma3", "paligemma"])
def test_reference_backend(family):
    batch, method = padded_batch(family), with_mca(TVAI) if family == "llava" else TVAI
    output = generate(ours(family, method, "reference"), batch, 12)
    assert_matches_two_pass(output, oracle(family), batch, method)


@pytest.mark.parametrize(
    ("family", "reason"), [("qwen2_5_vl", "several axes"), ("instructblip", "learned queries")]
)
def test_mca_is_refused_with_the_reason(family, reason):
    model = make_model(family, NAME)
    with pytest.raises(ValueError, match=reason):
        tvai_mca.configure(model, positions="manhattan")
    assert tvai_mca.configure(model).positions == "raster"


def test_qwen_video_counts_as_image():
    batch = make_batch("qwen2_5_vl", "3I4")
    batch["input_ids"][batch["input_ids"] == IMAGE] = VIDEO
    batch["mm_token_type_ids"] *= 2
    batch["pixel_values_videos"] = batch.pop("pixel_values")
    batch["video_grid_thw"] = batch.pop("image_grid_thw")
    assert_matches_two_pass(generate(ours("qwen2_5_vl"), batch), oracle("qwen2_5_vl"), batch, TVAI)


def test_onevision_video_and_untiled_images_under_mca():
    family, newline = "llava_onevision", (1, 1, False)
    ids = [5, 6, *[VIDEO] * (3 * 4 + 1), 7, *[IMAGE] * (2 * 17), 8, 9]
    batch = {
        "input_ids": torch.tensor([ids]),
        "pixel_values_videos": torch.randn(1, 3, 3, 12, 12),
        "pixel_values": torch.randn(2, 1, 3, 12, 12),
        "image_sizes": torch.tensor([[12, 24], [24, 12]]),
        "batch_num_images": torch.tensor([2]),
    }
    batch = {name: value.to(DEVICE) for name, value in batch.items()}
    grids = [(2, 2, False)] * 3 + [newline] + [(4, 4, False), newline] * 2
    method = type(TVAI)(**vars(TVAI) | {"grids": grids})
    assert_matches_two_pass(generate(ours(family, method), batch), oracle(family), batch, method)


def test_any_resolution_grid_follows_the_picture():
    family = "llava_next"
    grids = [(4, 4, False), (8, 2, True)]  # a tall picture, whose side padding the model removes
    batch = make_batch(family, "2I3")
    batch["image_sizes"] = torch.tensor([[24, 6]], device=DEVICE)
    batch["input_ids"] = torch.tensor([[5, 6, *[IMAGE] * 40, 7, 8]], device=DEVICE)
    del batch["attention_mask"]
    method = type(TVAI)(**vars(TVAI) | {"grids": grids})
    assert_matches_two_pass(generate(ours(family, method), batch), oracle(family), batch, method)

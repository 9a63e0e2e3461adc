"""Every image-text model type: it equals eager attention and the two-pass method, or is refused.

The batches are padded, and they and the answers run past each sliding window.
"""

import functools
import gc
import weakref

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import tvai_mca
from tests.models import family_table
from tests.support.devices import DEVICE, needs_triton
from tests.support.models import (
    BOOST,
    NAME,
    OFF,
    OLDEST,
    PAI,
    SUPPORTED,
    TVAI,
    VCD,
    WITH_MCA,
    WORDS_ONLY,
    apply,
    assert_close,
    assert_matches_two_pass,
    assert_same,
    cache_of,
    continued,
    generate,
    oracle,
    ours,
    per_token,
    with_mca,
    with_tables,
)
from tvai_mca.benchmarks.tiny_configs import ALL_FAMILIES
from tvai_mca.benchmarks.tiny_models import (
    FAMILIES,
    IMAGE,
    VIDEO,
    make_batch,
    make_config,
    make_model,
    padded_batch,
)
from tvai_mca.hf.compat import CACHE
from tvai_mca.hf.models import families
from tvai_mca.hf.models.template import image_marks_of

each_family = pytest.mark.parametrize(
    "family", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SUPPORTED]
)
model_of, stock_of = functools.cache(ours), functools.cache(make_model)


def set_to(family, method):
    apply(model_of(family), method)
    return model_of(family)


def test_the_docs_list_what_this_sweep_runs():
    if len(SUPPORTED) < len(families.SHIPPED):
        pytest.skip("this release of transformers lacks some families")
    page = family_table.PAGE.read_text(encoding="utf-8")
    assert page == family_table.with_tables(page, model_of), "run tests.models.family_table"


def test_every_family_has_a_tiny_model():
    assert ALL_FAMILIES.keys() >= families.SHIPPED
    assert not families.SHIPPED & families.REFUSED.keys()
    assert len(SUPPORTED) >= 40


@pytest.mark.parametrize(
    "model_type",
    sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() - {*SUPPORTED, "mistral4"}),
)
def test_any_other_type_is_refused_at_load(model_type):
    try:
        config = (make_config if model_type in FAMILIES else transformers.AutoConfig.for_model)(
            model_type
        )
    except (ImportError, ValueError) as error:
        pytest.skip(f"transformers cannot make its default config: {error}")
    name = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type]
    reason = families.REFUSED.get(model_type, "tvai-mca check --model")
    with pytest.raises(ValueError, match=f"does not support {model_type} models") as refusal:
        getattr(transformers, name)._from_config(config, attn_implementation=NAME)
    assert reason in str(refusal.value)


@each_family
@torch.no_grad()
def test_with_everything_off_it_equals_eager(family):
    models, alone = (set_to(family, OFF), stock_of(family)), make_batch(family, "I9")
    mask = alone.pop("attention_mask")
    with_gap = continued(padded_batch(family), padded_batch(family)["input_ids"], [5, 6, 7, 8])
    with_gap["attention_mask"][1, -4:-1] = 0
    for batch in (padded_batch(family), padded_batch(family, "right"), with_gap, alone):
        real = batch.get("attention_mask", mask).bool()
        assert_close(*(model(**batch).logits[real] for model in models))
    assert_same(*(generate(model, padded_batch(family), 8) for model in models))


@each_family
@pytest.mark.parametrize("method", [BOOST, TVAI], ids=["boost", "contrast"])
def test_it_equals_the_two_pass_method(family, method):
    method, batch = with_tables(method, family), padded_batch(family)
    model = set_to(family, method)
    output = generate(model, batch, 12)
    assert_matches_two_pass(output, oracle(family), batch, method)
    if not (family == "llama4" and OLDEST):  # in which the stock model takes no static cache
        options = {"disable_compile": family == "aria"}  # which Inductor fails on, on a GPU
        assert_same(generate(model, batch, 12, cache_implementation="static", **options), output)


@each_family
@pytest.mark.parametrize("method", [PAI, VCD], ids=["pai", "vcd"])
def test_a_second_prompt_equals_the_two_pass_method(family, method):
    model, reference, batch = set_to(family, method), oracle(family), padded_batch(family)
    if family == "llama4" and method is PAI:
        with pytest.raises(ValueError, match="scales its attention by a token's index"):
            generate(model, batch)
        return
    torch.manual_seed(0)
    output = generate(model, batch, 3)
    torch.manual_seed(0)
    assert_matches_two_pass(output, reference, batch, method, image_marks_of(model.config))


@each_family
@torch.no_grad()
def test_one_forward_scores_an_answer_as_generate_does(family):
    model, batch = set_to(family, with_tables(BOOST, family)), padded_batch(family)
    output, last = generate(model, batch, 12, **WORDS_ONLY), batch["input_ids"].shape[1] - 1
    assert_close(model(**batch).logits[:, -1].float(), output.logits[0])
    whole = continued(batch, output.sequences[:, :-1])
    scored = model(**whole, boost_from=last).logits[:, last:].float()
    assert_close(scored, torch.stack(output.logits, dim=1))


@each_family
@pytest.mark.parametrize("method", [BOOST, TVAI], ids=["boost", "contrast"])
def test_a_second_turn_equals_a_fresh_run(family, method):
    if FAMILIES[family].leading or family == "paligemma":
        pytest.skip("the model reads its whole prompt again")
    if family == "ernie4_5_vl_moe" and OLDEST:
        pytest.skip("in this release the stock model cannot go on from a cache")
    model, batch = set_to(family, method), make_batch(family, "9I2", "2I2")
    first = generate(model, batch, 30, **WORDS_ONLY)
    turn = continued(batch, first.sequences, [7, 8])
    second = generate(model, per_token(turn), 3, **{CACHE: cache_of(first)})
    assert_same(second, generate(model, turn, 3))


@pytest.mark.parametrize("family", WITH_MCA)
def test_contrast_with_mca(family):
    batch, method = padded_batch(family), with_mca(TVAI, family)
    output = generate(set_to(family, method), batch, 12)
    assert_matches_two_pass(output, oracle(family), batch, method)


@needs_triton
@pytest.mark.parametrize(
    ("family", "mca"),
    [("llava_next", True), ("gemma3", True)]
    + [(name, False) for name in ("paligemma", "gemma4", "llama4", "qwen3_5", "qwen3_vl")],
)
def test_the_kernels(family, mca):
    method, batch = (
        with_tables(with_mca(TVAI, family) if mca else TVAI, family),
        padded_batch(family),
    )
    output = generate(ours(family, method, "triton"), batch, 3)
    assert_matches_two_pass(output, oracle(family), batch, method)


@pytest.mark.parametrize("family", ["llava", "instructblip", "llama4", "qwen3_5", "gemma4"])
@pytest.mark.parametrize("method", [BOOST, TVAI], ids=["boost", "contrast"])
def test_del_frees_the_model_and_the_cache_at_once(family, method):
    generate(ours(family), padded_batch(family))  # lazy imports keep frames, and so their models
    gc.disable()
    try:
        model = ours(family, method)
        output = generate(model, padded_batch(family))
        held = [*model.modules(), cache_of(output).layers[0].sequence]
        left = [weakref.ref(own) for own in held]
        del model, output, held
        assert not [type(own()) for own in left if own() is not None]
    finally:
        gc.enable()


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

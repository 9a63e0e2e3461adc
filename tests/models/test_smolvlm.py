"""A real model, with its real processor and chat template."""

import itertools
import json

import pytest
import skimage.data
import torch
import transformers
from PIL import Image

import tvai_mca
from tests.support import smolvlm
from tests.support.devices import DEVICE, needs_triton
from tests.support.models import assert_matches_two_pass, generate
from tvai_mca import ops
from tvai_mca.benchmarks import two_pass
from tvai_mca.method.presets import STRENGTHS

pytestmark = pytest.mark.xdist_group("smolvlm")
CAT = Image.fromarray(skimage.data.chelsea())
LAYERS = {"text_layers": range(5, 20), "image_layers": range(9, 29)}


@pytest.fixture(scope="module")
def loaded():
    with pytest.MonkeyPatch.context() as patch:
        smolvlm.see_each_picture_once(patch)
        yield smolvlm.load()


@pytest.fixture
def model(loaded):
    vars(loaded.config).pop("tvai_mca", None)
    return loaded


def expected_case(model, index):
    """Configure the model for one recorded case, and return its inputs and its results."""
    if not transformers.utils.is_torchvision_greater_or_equal("0.27"):
        pytest.skip("the record needs Lanczos resizing, which came with torchvision 0.27")
    record = json.loads((smolvlm.DATA / "smolvlm_expected.json").read_bytes())
    case = record["cases"][index]
    tvai_mca.configure(model, **case["settings"])
    image = Image.open(smolvlm.DATA / record["image"])
    return smolvlm.encode(smolvlm.messages(image, record["prompt"])), case


def assert_reproduces(output, case):
    tokens = output.sequences[0, -len(output.logits) :]
    assert tokens.tolist() == case["tokens"][: len(tokens)]
    log_probs = torch.cat(output.scores).log_softmax(dim=1).gather(1, tokens[:, None]).flatten()
    # 1e-4, and half a unit of the record's last decimal.
    assert log_probs.tolist() == pytest.approx(case["log_probs"][: len(tokens)], abs=1.5e-4)


@smolvlm.needs_data
@pytest.mark.parametrize("index", range(5))
def test_recorded_runs(model, index):
    inputs, case = expected_case(model, index)
    assert_reproduces(generate(model, inputs, len(case["tokens"])), case)


@smolvlm.needs_data
@needs_triton
@pytest.mark.parametrize("index", [1, 4])
def test_recorded_runs_through_the_kernels(model, index, monkeypatch):
    inputs, case = expected_case(model, index)
    if DEVICE != "cuda":  # the interpreter is slow, so it takes one layer of each kind of boost
        attend, layers = ops.attend, itertools.cycle(range(30))

        def in_some_layers(call, backend):
            return attend(call, backend if next(layers) - index in (0, 4, 12, 24) else "torch")

        monkeypatch.setattr(ops, "attend", in_some_layers)
    tvai_mca.configure(model, backend="triton")
    assert_reproduces(generate(model, inputs, 24 if DEVICE == "cuda" else 2), case)


def test_bare_swap_is_tvai_and_leaves_each_system_prompt_out(model):
    systems = ("You are a careful assistant who names only what is there.", None)
    inputs = smolvlm.encode(*(smolvlm.messages(CAT, "Describe it.", text) for text in systems))
    words = smolvlm.processor().tokenizer.convert_ids_to_tokens(inputs["input_ids"][0])
    starts = [words.index("User"), 1]
    assert starts[0] > 10
    method = two_pass.Method(*STRENGTHS["generic"], **LAYERS, instruction_start=starts)
    output = generate(model, inputs, 3)
    try:
        assert_matches_two_pass(output, two_pass.install(model), inputs, method)
    finally:
        model.set_attn_implementation("tvai_triton")


def test_repetition_penalty_is_as_strong_as_on_the_stock_model(model):
    inputs = smolvlm.encode(smolvlm.messages(CAT, "Write a poem about this."))
    tvai_mca.configure(model, alpha=1e-9, beta=1e-9)
    output = generate(model, inputs, 16, repetition_penalty=1.5)
    assert not torch.equal(torch.cat(output.logits).argmax(dim=1), output.sequences[0, -16:])
    model.set_attn_implementation("sdpa")
    try:
        stock = generate(model, inputs, 16, repetition_penalty=1.5)
    finally:
        model.set_attn_implementation("tvai_triton")
    assert torch.equal(output.sequences, stock.sequences)


def test_pipeline(model):
    tvai_mca.configure(model, preset="llava-1.5/captions")
    conversation = smolvlm.messages(CAT, "Describe it.")
    pipeline = transformers.pipeline("image-text-to-text", model, processor=smolvlm.processor())
    (result,) = pipeline(conversation, max_new_tokens=8, return_full_text=False)
    tokens = generate(model, smolvlm.encode(conversation), 8).sequences[0, -8:]
    assert result["generated_text"].strip() == smolvlm.processor().decode(tokens).strip()


def test_the_learned_preset_equals_the_two_pass_method_and_names_the_cat(model):
    inputs = smolvlm.encode(smolvlm.messages(CAT, "What animal is this?"))
    settings = tvai_mca.configure(model, preset="smolvlm-256m")
    output, method = generate(model, inputs, 6), two_pass.Method(**settings.tables)
    assert "cat" in smolvlm.processor().decode(output.sequences[0, -6:]).lower()
    try:
        assert_matches_two_pass(output, two_pass.install(model), inputs, method)
    finally:
        model.set_attn_implementation("tvai_triton")

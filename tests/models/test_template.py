"""Finding the first user turn under templates in the style of each family's."""

import copy

import pytest
import torch
import transformers

import tvai_mca
from tests.support import smolvlm
from tests.support.models import NAME
from tvai_mca.benchmarks.tiny_models import make_model
from tvai_mca.hf.template import find_marker, markers_of


def template(turn, opening="", closing=""):
    return opening + "{% for m in messages %}" + turn + "{% endfor %}" + closing


VICUNA = template("{% if m.role != 'system' %}{{ m.role.upper() }}: {% endif %}{{ m.content }} ")
CHATML = template(
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}",
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe helpful.<|im_end|>\n{% endif %}",
)
MISTRAL = template(
    "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'system' %}<<SYS>>{{ m.content }}<</SYS>>"
    "{% else %} {{ m.content }}</s> {% endif %}"
)
GEMMA = template(
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ m.content }}<end_of_turn>{{ '\\n' }}",
    "<bos>",
)


@pytest.fixture
def tokenizer():
    return copy.copy(smolvlm.processor().tokenizer)


@pytest.mark.parametrize(
    ("source", "marker"),
    [
        (VICUNA, "USER:"),
        (CHATML, "<|im_start|>user"),
        (MISTRAL, "[INST]"),
        (GEMMA, "<start_of_turn>user"),
    ],
    ids=["vicuna", "chatml", "mistral", "gemma"],
)
def test_first_user_turn_is_found(tokenizer, source, marker):
    tokenizer.chat_template = source
    turns = zip(
        ("system", "user", "assistant", "user"), ("Serve the user.", "A?", "B.", "C?"), strict=True
    )
    text = tokenizer.apply_chat_template(
        [{"role": r, "content": c} for r, c in turns], tokenize=False
    )
    ids, markers = tokenizer.encode(text), markers_of(tokenizer)
    start = int(find_marker(torch.tensor([ids]), markers))
    assert tokenizer.decode(ids[start:]).count(marker) == 2
    assert tokenizer.decode(ids[start + 1 :]).count(marker) == 1
    assert find_marker(torch.tensor([tokenizer.encode("A bare prompt")]), markers) == -1


@pytest.mark.parametrize("source", [None, "{{ raise_exception('one turn only') }}"])
def test_no_usable_template_gives_no_marker(tokenizer, source):
    tokenizer.chat_template = source
    assert markers_of(tokenizer) == []


def test_the_template_is_found_where_the_model_was_and_outlives_the_processor(tokenizer, tmp_path):
    def load(folder, **options):
        auto = transformers.AutoModelForCausalLM
        return auto.from_pretrained(tmp_path / folder, attn_implementation=NAME, **options)

    def logits(model):
        return model(ids, image_mask=ids < 0).logits

    ids = torch.tensor([tokenizer.encode("Be kind and brief. USER: Why? ASSISTANT:")])
    alone = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer)
    alone.chat_template = VICUNA
    alone.save_pretrained(tmp_path / "repo/inner")
    for folder in ("repo/inner", "bare"):
        make_model("llama", vocab_size=len(tokenizer)).save_pretrained(tmp_path / folder)
    load("repo", subfolder="inner").save_pretrained(tmp_path / "copy")
    by_hand = load("bare")
    with pytest.warns(UserWarning, match="system prompt would be boosted"):
        with_system = logits(by_hand)
    tvai_mca.configure(by_hand, instruction_start=len(tokenizer.encode("Be kind and brief.")))
    assert torch.equal(logits(load("repo", subfolder="inner")), logits(by_hand))
    assert torch.equal(logits(load("copy")), logits(by_hand))
    assert not torch.equal(with_system, logits(by_hand))

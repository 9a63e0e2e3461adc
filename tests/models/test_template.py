"""Finding the first user turn under templates in the style of each family's."""

import copy

import pytest

from tests.support import smolvlm
from tvai_mca.hf.template import marker_of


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
    found, ids = marker_of(tokenizer), tokenizer.encode(text)
    assert found.text == marker
    rest = tokenizer.decode(ids[found.find(ids) :])
    assert rest.count(marker) == 2
    assert marker not in tokenizer.decode(ids[found.find(ids) + 1 :]).partition("A?")[0]
    assert "Serve" not in rest
    assert found.find(tokenizer.encode("A bare prompt")) is None


@pytest.mark.parametrize("source", [None, "{{ raise_exception('one turn only') }}"])
def test_no_usable_template_gives_no_marker(tokenizer, source):
    tokenizer.chat_template = source
    assert marker_of(tokenizer) is None

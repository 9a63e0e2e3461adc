"""Finding the first user turn under templates in the style of each family's."""

import copy

import pytest
import torch
import transformers

import tvai_mca
from tests.support import smolvlm
from tests.support.models import NAME
from tvai_mca.benchmarks.tiny_models import make_config, make_model
from tvai_mca.hf.models.template import template_of
from tvai_mca.method.instruction import find_marker, read_template
from tvai_mca.method.tokens import Tokens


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


# These two write the system prompt inside the first user turn.
INSIDE = template(
    "{% if m.role == 'user' %}USER{% if loop.index0 == 1 %}BEFORE{{ messages[0].content }}AFTER"
    "{% endif %}{{ m.content | trim }}END{% elif m.role == 'assistant' %}{{ m.content }}END"
    "{% endif %}"
).replace("END", "<end_of_utterance>")
LLAMA_2 = INSIDE.replace("USER", "[INST] ").replace("BEFORE", "<<SYS>>\n")
LLAMA_2 = LLAMA_2.replace("AFTER", "\n<</SYS>>\n\n")
GEMMA_3 = INSIDE.replace("USER", "<|im_start|>user{{ '\\n' }}").replace("BEFORE", "")
GEMMA_3 = GEMMA_3.replace("AFTER", "\n\n")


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
    ids, markers = tokenizer.encode(text), read_template(tokenizer).user_turn
    start = int(find_marker(torch.tensor([ids]), markers))
    assert tokenizer.decode(ids[start:]).count(marker) == 2
    assert tokenizer.decode(ids[start + 1 :]).count(marker) == 1
    assert find_marker(torch.tensor([tokenizer.encode("A bare prompt")]), markers) == -1


@pytest.mark.parametrize("source", [None, "{{ raise_exception('one turn only') }}"])
def test_no_usable_template_gives_no_marker(tokenizer, source):
    tokenizer.chat_template = source
    assert read_template(tokenizer) == ([], [])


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


def test_a_template_that_is_saved_late_is_found_and_also_serves_embeddings(tokenizer, tmp_path):
    ids = torch.tensor([tokenizer.encode("Be kind and brief. USER: Why? ASSISTANT:")])
    make_model("llama", vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=NAME)
    with pytest.warns(UserWarning, match="system prompt would be boosted"):
        model(ids, image_mask=ids < 0)
    alone = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer)
    alone.chat_template = VICUNA
    alone.save_pretrained(tmp_path)
    ways = {"input_ids": ids}, {"inputs_embeds": model.get_input_embeddings()(ids)}
    found = [model(**way, image_mask=ids < 0).logits for way in ways]
    tvai_mca.configure(model, instruction_start=len(tokenizer.encode("Be kind and brief.")))
    assert all(torch.equal(logits, model(ids, image_mask=ids < 0).logits) for logits in found)


@pytest.mark.parametrize("source", [LLAMA_2, GEMMA_3], ids=["llama-2", "gemma-3"])
@pytest.mark.parametrize(
    ("system", "question"),
    [("Be brief.", "@Look."), (None, "@@Look."), (None, "Look.\n\nWhy?@")],
)
def test_a_system_prompt_inside_the_user_turn_is_left_out(tokenizer, source, system, question):
    opening = "<fake_token_around_image>"
    tokenizer.chat_template, tokenizer.boi_token = source, opening
    tokenizer.full_image_sequence = f"\n\n{opening}<image>\n\n"
    turns = [("system", system)] * bool(system) + [("user", question)]
    messages = [{"role": role, "content": text} for role, text in turns]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False)
    ids = torch.tensor([tokenizer.encode(prompt.replace("@", tokenizer.full_image_sequence))])

    config = make_config("llama")
    config.tvai_mca_user_turn, config.tvai_mca_system_end = read_template(tokenizer)
    is_image = ids == tokenizer.convert_tokens_to_ids("<image>")
    tokens = Tokens.text(*ids.shape)._replace(ids=ids, image=is_image)
    instruction = tokenizer.decode(ids[0, template_of(config).instruction_start(tokens) :])
    assert "Look." in instruction
    assert "brief" not in instruction

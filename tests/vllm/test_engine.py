"""One engine with few pages and short steps, under everything that a request may ask for."""

import re

import pytest
import vllm
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

from tests.vllm import checkpoints
from tests.vllm.engines import (
    BOOST,
    CONTRAST,
    OFF,
    SMALL,
    Ask,
    ask,
    assert_answers,
    engine,
    expected,
    mixed,
    scheduler_of,
    tables,
)
from tvai_mca.vllm import engine_options

QUESTION = (0, "What is this, if you please?")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.save("llava", tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def llm(model):
    """It also warms up as a server does, with made-up requests under these settings."""
    options = {"num_gpu_blocks_override": 14, "max_model_len": 128, "max_num_batched_tokens": 37}
    options |= {"async_scheduling": True, "kernel_config": {"enable_jit_warmup": True}}
    options |= {"enforce_eager": False, "compilation_config": {"mode": "NONE"}}
    with engine(model, tables() | {"gamma": 1.2}, **options, disable_log_stats=False) as started:
        yield started


def test_preempted_requests_resume_and_free_their_pages(llm, model):
    asks = mixed(24)
    assert_answers(ask(llm, asks), model, asks, tables() | {"gamma": 1.2})
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    assert counts["vllm:num_preemptions"] > 0
    assert scheduler_of(llm).kv_cache_manager.usage == 0


@pytest.mark.parametrize("method", [BOOST, CONTRAST], ids=["boost", "contrast"])
def test_the_prompt_is_shared_and_boosted_keys_are_not(llm, model, method):
    """The prompt fills three pages exactly, so its boosted last token is in a full one."""
    llm.reset_prefix_cache()
    own = Ask((0, "x" * 27), method, 18)
    (first,) = ask(llm, [own])
    assert len(first.prompt_token_ids) == 48

    def carried_on(**options):
        """Without TVAI, from the boosted answer. The picture's 16 ids go back to one."""
        ids = [
            *first.prompt_token_ids[:3],
            *first.prompt_token_ids[18:],
            *first.outputs[0].token_ids,
        ]
        prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": own.pictures}}
        params = vllm.SamplingParams(
            temperature=0, max_tokens=2, logprobs=0, extra_args={"tvai_preset": "off"}, **options
        )
        return llm.generate(prompt, params, use_tqdm=False)[0]

    cached, fresh = carried_on(), carried_on(skip_reading_prefix_cache=True)
    assert (cached.num_cached_tokens, fresh.num_cached_tokens) == (32, 0)
    scores = (output.outputs[0].cumulative_logprob for output in (cached, fresh))
    assert next(scores) == pytest.approx(next(scores), abs=1e-4)
    again = ask(llm, [own._replace(tokens=3)])  # nor does it take the plain keys now cached
    assert again[0].num_cached_tokens == 32
    assert_answers(again, model, [own._replace(tokens=3)], tables())


def test_penalties_and_biases_come_before_the_cut_off(llm, model):
    asks = [Ask(QUESTION, CONTRAST | OFF | {"cutoff": 0.9}, 8)]
    outputs = ask(llm, asks, repetition_penalty=3.0)
    assert_answers(outputs, model, asks, repetition_penalty=3.0)
    assert list(ask(llm, asks, logit_bias={7: 100})[0].outputs[0].token_ids) == [7] * 8


def test_several_samples_each_pass_the_cut_off(llm, model):
    """A cut-off of 1 leaves one token, so any temperature gives the greedy answer."""
    strict, loose = (Ask(QUESTION, CONTRAST | OFF | {"cutoff": cutoff}) for cutoff in (1, 0))
    outputs = ask(llm, [strict, loose], n=3, temperature=2.0, seed=1)
    assert_answers(outputs[:1], model, [strict])
    assert len({tuple(answer.token_ids) for answer in outputs[1].outputs}) == 3
    assert list(outputs[1].outputs[0].token_ids) != expected(model, loose)[1]


def test_a_grammar_always_has_a_token_left(llm):
    grammar = StructuredOutputsParams(regex="[a-c]{3}-[0-9]{2}")
    asks = [Ask(QUESTION, CONTRAST | {"cutoff": 1}, 6)]
    assert re.fullmatch(
        grammar.regex, ask(llm, asks, structured_outputs=grammar)[0].outputs[0].text
    )


def test_contrast_fills_the_context_and_no_more(llm, model):
    """A prompt of 115 tokens leaves 14 of the 128 places for its last token and the new ones."""
    fits = Ask(("x" * 110,), CONTRAST | OFF, 7)
    assert_answers(ask(llm, [fits, fits._replace(tokens=None)]), model, [fits, fits])
    with pytest.raises(VLLMValidationError, match="7 fit after this prompt of 115, and the"):
        ask(llm, [fits._replace(tokens=8)])
    assert len(ask(llm, [Ask(fits.parts, BOOST, 13)])[0].outputs[0].token_ids) == 13


def test_beam_search_is_refused(llm):
    with pytest.raises(VLLMValidationError, match="beam search sends each answer back"):
        llm.beam_search([{"prompt": "Hello"}], BeamSearchParams(beam_width=2, max_tokens=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": {"method": "ngram"}}, "speculative decoding"),
        ({"kv_transfer_config": {"kv_connector": "Example", "kv_role": "kv_both"}}, "KV connector"),
        ({"kv_cache_dtype": "fp8"}, "a quantised cache"),
        ({"enable_lora": True, "pipeline_parallel_size": 2}, "LoRA.*or with pipeline"),
        ({"attention_backend": "TRITON_ATTN"}, "another attention backend"),
        ({"worker_cls": "auto"}, "must both be those of engine_options"),
        (engine_options(preset="smolvlm-256m"), "a table for 30 layers"),
        (engine_options(preset="pai"), "only against the plain model"),
    ],
    ids=lambda x: "" if isinstance(x, str) else next(iter(x)),
)
def test_what_cannot_be_right_is_refused_at_start(model, options, message):
    with pytest.raises(ValueError, match=message):
        vllm.EngineArgs(model, **SMALL | engine_options() | options).create_engine_config()

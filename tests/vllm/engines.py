"""Engines, requests, and what transformers answers to the same requests."""

import contextlib
import functools
import gc
from typing import NamedTuple

import numpy as np
import torch
import transformers
import vllm
from PIL import Image
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry

from tvai_mca.vllm import engine_options

# vLLM would import itself again, in a new process, to look at each model class.
registry._run_in_subprocess = lambda function: function()

SMALL = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 8,
    "block_size": 16,
    "kv_cache_memory_bytes": 2**26,
    "limit_mm_per_prompt": {"image": 2, "video": 0},
    "kernel_config": {"enable_jit_warmup": False},
}
# Strong, and different from layer to layer, so that a mistake moves the scores.
_LAYERS = {"text_layers": [0, 1], "image_layers": [1, 2]}
OFF = {"preset": "off"}
BOOST = {"alpha": 0.9, "beta": 0.6, "gamma": 1, **_LAYERS}
CONTRAST = BOOST | {"gamma": 1.6}
DEFAULT = {}


@contextlib.contextmanager
def engine(model, settings=None, **options):
    llm = vllm.LLM(model, **engine_options(**settings or {}), **SMALL | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.unfreeze()
        cleanup_dist_env_and_memory()


def tables(depth=3, heads=4):
    gains, biases = torch.rand(2, depth, heads, 3, generator=torch.Generator().manual_seed(0)) - 0.5
    return {"preset": "off", "gains": gains, "biases": 2 * biases}


def picture(seed):
    size = (18, 24) if seed % 2 else (12, 12)
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


class Ask(NamedTuple):
    """`parts` are the user's texts and pictures; a number stands for a made-up picture."""

    parts: tuple
    method: dict
    tokens: int = 6
    system: str = ""

    @property
    def pictures(self):
        pictures = (part for part in self.parts if not isinstance(part, str))
        return [picture(part) if isinstance(part, int) else part for part in pictures]

    @property
    def extra_args(self):
        return {f"tvai_{name}": value for name, value in self.method.items()}

    def messages(self, show=lambda image: {"type": "image", "image": image}):
        pictures = map(show, self.pictures)
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else next(pictures)
            for part in self.parts
        ]
        system = [{"role": "system", "content": [{"type": "text", "text": self.system}]}]
        return system * bool(self.system) + [{"role": "user", "content": content}]


def mixed(tokens=6):
    """Every method, with prompts that share pages, have two pictures, and have none."""
    return [
        Ask((0, "What is this, if you please?"), CONTRAST, tokens),
        Ask((0, "What is this, if you please?"), OFF, tokens),
        Ask(("Look: ", 1, "and", 2, "Well?"), DEFAULT, tokens, system="Be brief."),
        Ask((1, "Count."), BOOST, tokens, system="Be kind."),
        Ask(("Say something.",), CONTRAST | {"alpha": 0.3, "cutoff": 0.5}, tokens),
        Ask((3, "Go"), {"gamma": 1.3, "instruction_start": 2}, tokens),
    ]


def ask(llm, asks, **sampling):
    messages = [
        own.messages(lambda image: {"type": "image_pil", "image_pil": image}) for own in asks
    ]
    sampling = {"temperature": 0, "logprobs": 3, "ignore_eos": True} | sampling
    params = [
        vllm.SamplingParams(max_tokens=own.tokens, extra_args=own.extra_args, **sampling)
        for own in asks
    ]
    return llm.chat(messages, params, use_tqdm=False, chat_template_content_format="openai")


@functools.cache
def _reference(model):
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(
        model, attn_implementation="tvai_triton", dtype=torch.float32
    )
    loaded.generation_config.eos_token_id = None
    return loaded


def expected(model, own, settings=None, processor=None, **options):
    """The prompt's ids, the new tokens, and the log-probabilities at each step."""
    processor = processor or transformers.AutoProcessor.from_pretrained(model)
    inputs = processor.apply_chat_template(
        own.messages(),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    tvai = (settings or {}) | own.method
    if "preset" in own.method:  # which replaces all but the server's positions
        tvai = own.method | {name: tvai[name] for name in tvai.keys() & {"positions"}}
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = _reference(model).generate(
        **inputs, max_new_tokens=own.tokens, tvai=tvai | {"backend": "torch"}, **options
    )
    prompt = inputs["input_ids"][0].tolist()
    return (
        prompt,
        output.sequences[0, len(prompt) :].tolist(),
        torch.cat(output.logits).log_softmax(1),
    )


def assert_answers(outputs, model, asks, settings=None, **options):
    """The same tokens as in transformers, with the same log-probabilities for the likeliest."""
    for output, own in zip(outputs, asks, strict=True):
        prompt, tokens, logprobs = expected(model, own, settings, **options)
        assert output.prompt_token_ids == prompt
        for answer in output.outputs:
            assert list(answer.token_ids) == tokens, own
            for step, row in zip(answer.logprobs, logprobs, strict=True):
                actual = torch.tensor([entry.logprob for entry in step.values()])
                torch.testing.assert_close(actual, row[list(step)], atol=2e-4, rtol=0)


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler

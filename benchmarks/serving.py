"""What a request costs in vLLM: ours beside stock's, and beside two paired requests.

    python -m benchmarks.serving --model HuggingFaceTB/SmolVLM-256M-Instruct

It always counts cache slots and bytes, from the plans that the kernels get. With a GPU and vLLM it
also times whole batches.
"""

import argparse
import gc
import importlib.util
import itertools
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tvai_mca.benchmarks.report import table
from tvai_mca.hf.config import size_of
from tvai_mca.method.instruction import Template
from tvai_mca.method.settings import Settings
from tvai_mca.plan import STOP
from tvai_mca.testing.machine import device_name
from tvai_mca.vllm import engine_options
from tvai_mca.vllm.batch import Seats, Work
from tvai_mca.vllm.service import Service

OFF, CONTRAST = {"tvai_preset": "off"}, {"tvai_preset": "generic"}
# Each picture's requests. The server's own settings are a table. Nothing keeps a pair in step or
# combines its logits, so the pair's figure is the best that such a method could reach.
METHODS: dict[str, list[dict[str, Any]]] = {
    "off": [OFF],
    "table": [{}],
    "contrast": [CONTRAST],
    "two paired requests": [OFF, CONTRAST | {"tvai_gamma": 1}],
}
_PAGE, _ROUNDS = 16, 3


def count(config: Any, prompt: int, new: int) -> dict[str, dict[str, int]]:
    """The slots that a request holds, and the bytes of 16-bit keys and values that it reads."""
    text, cpu = config.get_text_config(), torch.device("cpu")
    slot_bytes = 4 * text.num_hidden_layers * text.num_key_value_heads * text.head_dim
    service = Service(config, Settings(), Template([], []))
    seats = Seats(service, [None], range(service.size.heads), (1, prompt + 2 * new), 2, cpu)

    def keys_in_each_step(arguments: dict[str, Any]) -> Iterator[int]:
        seats.admit(0, service.prompt([0] * prompt, (), service.settings_for(arguments)))
        for done in range(prompt, prompt + new - 1):
            work = Work(np.array([0]), np.array([done]), np.array([1]), np.array([False]))
            yield int(seats.step(work, torch.empty(0)).plans[None].rows[0, STOP].max())

    counts, shared = {}, (prompt - 1) // _PAGE * _PAGE  # by the prefix cache
    for name, requests in METHODS.items():
        steps = [list(keys_in_each_step(own)) for own in requests]
        slots = shared + sum(-(-own[-1] // _PAGE) * _PAGE - shared for own in steps)
        counts[name] = {"slots": slots, "bytes": slot_bytes * sum(map(sum, steps))}
    return counts


def time_all(model: str, n_pictures: int, new: int, options: dict[str, Any]) -> dict[str, float]:
    """Each contender's answers per second. Every round has new pictures, so nothing is cached."""
    import vllm
    from PIL import Image

    seeds = itertools.count()

    def rate(llm: Any, requests: Sequence[dict[str, Any]]) -> float:
        size = n_pictures, 336, 336, 3
        noise = np.random.default_rng(next(seeds)).integers(0, 256, size, np.uint8)
        pictures = ({"type": "image_pil", "image_pil": Image.fromarray(x)} for x in noise)
        question = {"type": "text", "text": "Please help me describe the image in detail."}
        chats = [
            [{"role": "user", "content": [own, question]}] for own in pictures for _ in requests
        ]
        sampling = {"temperature": 0, "max_tokens": new, "ignore_eos": True}
        params = [vllm.SamplingParams(extra_args=own, **sampling) for own in requests] * n_pictures
        start = time.perf_counter()
        llm.chat(chats, params, use_tqdm=False)
        return n_pictures / (time.perf_counter() - start)

    size = size_of(transformers.AutoConfig.from_pretrained(model))
    gains, biases = torch.rand(2, *size, 3, generator=torch.Generator().manual_seed(0)) - 0.5
    ours = engine_options(preset="off", gains=gains, biases=biases)
    rates: dict[str, float] = {}
    for methods, own in ((METHODS, ours), ({"stock": METHODS["table"]}, {})):
        llm = vllm.LLM(model, **options | own)
        rounds = [[rate(llm, each) for each in methods.values()] for _ in range(1 + _ROUNDS)]
        rates |= dict(
            zip(methods, map(statistics.median, zip(*rounds[1:], strict=True)), strict=True)
        )
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()
    return rates


def page(result: dict[str, Any]) -> str:
    counts, rates = result["counts"], result.get("answers_per_second")
    rows = [("request", "cache slots", "GiB read in decoding")]
    rows += [(name, str(x["slots"]), f"{x['bytes'] / 2**30:.1f}") for name, x in counts.items()]
    parts = [f"LLaVA-1.5-7B's shape, {result['counted']}:", table(rows)]
    if rates is None:
        return "\n\n".join([*parts, "Throughput is unmeasured: it needs a GPU and vLLM."])
    timed = [("request", "answers per second", "× stock", "× paired")] + [
        (
            name,
            f"{x:.3g}",
            *(f"{x / rates[other]:.2f}" for other in ("stock", "two paired requests")),
        )
        for name, x in rates.items()
    ]
    return "\n\n".join([*parts, f"{result['timed']}:", table(timed)])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--pictures", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--engine-options", type=json.loads, default={}, help="vllm.LLM's, as JSON")
    parser.add_argument("--rehearse", action="store_true", help="time it even without a GPU")
    parser.add_argument("--output", type=Path, help="a Markdown file for the tables")
    options = parser.parse_args(arguments)
    new, gpu = options.new_tokens, torch.cuda.is_available()
    result: dict[str, Any] = {"counted": f"640 prompt tokens and {new} new ones"}
    result["counts"] = count(transformers.LlavaConfig(), 640, new)
    if (gpu or options.rehearse) and importlib.util.find_spec("vllm") is not None:
        rates = time_all(options.model, options.pictures, new, options.engine_options)
        device = device_name(torch.device("cuda")) if gpu else "a stand-in, as a rehearsal"
        result["timed"] = f"{options.model} on {device}, {options.pictures} pictures at once"
        result["answers_per_second"] = rates
    if options.output is not None:
        options.output.write_text(page(result) + "\n", encoding="utf-8")
    print(page(result))


if __name__ == "__main__":
    main()

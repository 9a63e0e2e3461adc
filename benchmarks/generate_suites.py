"""Whole `generate` beside the two-pass method and the stock model."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers

import tvai_mca
from tvai_mca.benchmarks import timing, tiny_models, two_pass
from tvai_mca.checks import first_line
from tvai_mca.hf.compat import CACHE

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# What differs from transformers' default configs, for models of these shapes with random weights.
_SHAPES: dict[str, dict[str, Any]] = {
    "LLaVA-7B": {
        "model_type": "llava",
        "text_config": {"model_type": "llama", "vocab_size": 32064},
    },
    "SmolVLM-256M": {
        "model_type": "idefics3",
        "image_token_id": 49190,
        "scale_factor": 4,
        "text_config": {
            "model_type": "llama", "vocab_size": 49280, "hidden_size": 576,
            "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9,
            "num_key_value_heads": 3,
        },
        "vision_config": {
            "hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16,
        },
    },
}  # fmt: skip
# One family for each kind of decoder.
_TINY = ("llava", "qwen3_vl", "gemma3", "paligemma", "gemma4", "llama4", "qwen3_5", "lfm2_vl")


class Case(NamedTuple):
    """`model` is "SmolVLM", one of the shapes above, or a family's tiny model."""

    model: str
    dtype: str
    batch: int
    new_tokens: int
    static: bool = False
    preset: str | None = None

    def __str__(self) -> str:
        mode = ", static cache" if self.static else ""
        mode += f", {self.preset}" if self.preset else ""
        return f"{self.model} {self.dtype}, batch {self.batch}, {self.new_tokens} tokens{mode}"


def cases(suite: str, device: torch.device, quick: bool) -> list[Case]:
    """Tiny models have next to no arithmetic, so they show the time that the host spends."""
    if quick:
        return [Case("llava" if suite == "generate" else "gemma3", "float32", 2, 8)]
    if suite == "families":
        return [Case(family, "float32", 1, 64) for family in _TINY]
    if device.type == "cuda":
        return [
            Case("LLaVA-7B", "bfloat16", 1, 32),
            Case("LLaVA-7B", "bfloat16", 1, 8),
            Case("LLaVA-7B", "bfloat16", 16, 32),
            Case("SmolVLM-256M", "bfloat16", 1, 32),
            Case("LLaVA-7B", "bfloat16", 1, 64, static=True),  # last, since it compiles for minutes
        ]
    return [
        Case("SmolVLM", "bfloat16", 1, 48),
        Case("SmolVLM", "float32", 1, 48),
        *(Case("SmolVLM", "bfloat16", 1, 128, preset=name) for name in ("pai", "vcd")),
        Case("SmolVLM", "bfloat16", 1, 256),  # the longest is last, so that every case starts early
    ]


@functools.lru_cache(maxsize=1)
def _model(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    auto = transformers.AutoModelForImageTextToText
    if name == "SmolVLM":
        return auto.from_pretrained(SMOLVLM, dtype=dtype).to(device)
    if name not in _SHAPES:
        return tiny_models.make_model(name, None).to(device)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(_SHAPES[name]))
    with device:
        return auto.from_config(config, dtype=dtype).eval()


def _inputs(case: Case, model: Any) -> dict[str, Any]:
    if case.model in tiny_models.FAMILIES:
        tiny = tiny_models.make_batch(case.model, *["3I9"] * case.batch)
        return {name: x.to(model.device) for name, x in tiny.items()}
    smol, generator = "SmolVLM" in case.model, torch.Generator().manual_seed(0)
    before, image, after = (5, 64, 14) if smol else (35, 576, 29)
    ids = torch.randint(100, 30000, (case.batch, before + image + after), generator=generator)
    ids[:, before : before + image] = model.config.image_token_id
    shape = (case.batch, 1, 3, 512, 512) if smol else (case.batch, 3, 336, 336)
    pixels = torch.randn(shape, generator=generator).to(model.dtype)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": pixels}
    return {name: x.to(model.device) for name, x in inputs.items()}


class _Run:
    """Runs of one case. As a streamer, it notes when each token reaches the host."""

    def __init__(self, case: Case, inputs: dict[str, Any]) -> None:
        self.case, self.inputs = case, inputs
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def sample(self) -> list[float]:
        """The latest run's seconds to its first token, and to its last."""
        return [self.times[n] - self.times[0] for n in (1, -1)]

    def generate(self, model: Any, lens: bool = False, **options: Any) -> list[Any]:
        options |= {"cache_implementation": "static"} if self.case.static else {}
        start = time.perf_counter()
        with tvai_mca.lens.record(model) if lens else contextlib.nullcontext():
            output = model.generate(
                **self.inputs,
                **options,
                max_new_tokens=self.case.new_tokens,
                eos_token_id=None,
                do_sample=False,
                streamer=self,
                return_dict_in_generate=True,
            )
        self.times = [start, *self.times[-self.case.new_tokens :]]
        return [output[CACHE]]

    def two_pass(self, model: Any, method: two_pass.Method) -> list[Any]:
        self.times = [time.perf_counter()]
        runner = two_pass.TwoPass(model, self.inputs, method)
        for tokens in runner.greedy(self.case.new_tokens):
            self.put(tokens)
        return runner.caches


def run_case(case: Case, device: torch.device, quick: bool, backend: str | None) -> dict[str, Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.compiler.reset()
    stock = _model(case.model, getattr(torch, case.dtype), device)
    # Copies that share the weights, so that no contender carries another's hooks.
    ours, eager = (copy.deepcopy(stock, {id(p): p for p in stock.parameters()}) for _ in range(2))
    ours.set_attn_implementation("tvai_triton")
    settings = tvai_mca.configure(ours, preset=case.preset, instruction_start=1, backend=backend)
    names = ("alpha", "beta", "gamma", "text_layers", "image_layers", "against")
    method = two_pass.Method(**{name: getattr(settings, name) for name in names})
    run = _Run(case, _inputs(case, stock))
    jobs: dict[str, Callable[[], list[Any]]] = {
        "ours": functools.partial(run.generate, ours),
        "two-pass eager": functools.partial(run.two_pass, two_pass.install(eager), method),
        "stock": functools.partial(run.generate, stock),
    }
    if case.preset:  # a baseline's goal is set against its two passes alone
        del jobs["stock"]
    elif not case.static and case.new_tokens <= 64:
        jobs["ours + lens"] = functools.partial(run.generate, ours, lens=True)
        if device.type == "cuda":
            jobs["ours, no graph"] = functools.partial(run.generate, ours, disable_compile=True)
    if "SmolVLM" in case.model and not case.preset:
        jobs["learned table"] = functools.partial(
            run.generate, ours, tvai={"preset": "smolvlm-256m"}
        )
    roles = {"ours": "ours", "two-pass eager": "peer"}
    rows: dict[str, dict[str, Any]] = {name: {"role": roles.get(name, "ceiling")} for name in jobs}
    times: dict[str, list[list[float]]] = {}
    for name, job in jobs.items():
        try:
            held = sum(_storage_sizes(job()))  # which lacks a baseline's second prompt
            rows[name]["cache_bytes"] = None if case.preset else held
            rows[name]["first_call_seconds"] = run.times[-1] - run.times[0]
            times[name] = [] if device.type == "cuda" else [run.sample()]  # a CPU compiles nothing
        except Exception as error:  # out of memory, most likely
            rows[name]["error"] = first_line(error)
            times.pop(name, None)
    rounds = 2 if quick else 9 if case.model in tiny_models.FAMILIES else 3
    for _ in range(rounds - (device.type != "cuda")):
        for name, samples in times.items():
            if device.type == "cuda":
                rows[name]["peak_bytes"] = timing.peak_bytes(jobs[name], device)
            else:
                jobs[name]()
            samples.append(run.sample())
    for name, samples in times.items():
        first = timing.summarise([first for first, _ in samples])["seconds"]
        rest = timing.summarise([last - first for first, last in samples])["seconds"]
        rows[name] |= timing.summarise([last for _, last in samples])
        rows[name] |= {"first_token_seconds": first, "step_seconds": rest / (case.new_tokens - 1)}
    vars(stock).pop("_compiled_call", None)  # or the next case's copies would call this model
    return {"batch": case.batch, "contenders": rows}


def _storage_sizes(caches: list[Any]) -> Iterator[int]:
    for layer in (layer for cache in caches for layer in cache.layers):
        if getattr(layer, "keys", None) is not None:  # a recurrent layer has none
            yield layer.keys.untyped_storage().nbytes() + layer.values.untyped_storage().nbytes()

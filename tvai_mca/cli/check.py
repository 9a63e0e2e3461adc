"""`tvai-mca check`: hold the operator, or a whole model, to the eager reference on this device."""

import functools
import math
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tvai_mca.checks import first_line
from tvai_mca.cli.shapes import CHECK_SHAPE, give_json, given_shapes, place, text_stream
from tvai_mca.hf.models.families import FAMILIES, REFUSED, Family, register_family
from tvai_mca.testing.machine import describe_machine, one_line
from tvai_mca.testing.parity import Parity
from tvai_mca.testing.problems import PAGES, Problem, Shape

Cases = Iterator[tuple[str, Callable[[], Sequence[Parity]]]]

# Each costs a GPU a few seconds of compilation, so features share cases.
_CASES = {
    "forward": ("prefill", "boost", "padding"),
    "forward, MCA": ("prefill", "boost", "mca"),
    "backward, per head": ("training", "tables", "padding", "window", "lse"),
    "backward, MCA, RoPE": ("training", "boost", "mca", "rope"),
    "decode": ("decode", "boost", "padding"),
    "decode, MCA, RoPE": ("decode", "boost", "mca", "rope"),
    "decode, per head, cap": ("decode", "tables", "window", "cap", "lse"),
    "both branches": ("twin", "boost", "padding"),
    "paged, MCA": ("prefill", "tables", "mca", PAGES),
    "paged, both branches": ("twin", "tables", PAGES),
}
_LINE = "{:<24}{:<11}{:>10}{:>10}  {}"


def run(options: Namespace) -> int:
    (device, dtype), shapes = place(options), given_shapes(options, CHECK_SHAPE)
    if shapes and options.model is not None:
        raise ValueError("--model has a shape of its own; leave out the options that name one")
    machine, log = describe_machine(device, dtype, options.backend), text_stream(options)
    print(one_line(machine), file=log)
    on_trial = None if options.model is None else _register_on_trial(options.model)
    if options.model is None:
        groups = {
            s: _operator_cases(s, device, dtype, options.backend) for s in shapes or [CHECK_SHAPE]
        }
    else:
        groups = {options.model: _model_cases(options, device, machine["dtype"])}
    rows: list[dict[str, Any]] = []
    for subject, cases in groups.items():
        print(f"\n{subject}\n" + _LINE.format("case", "result", "error", "allowed", ""), file=log)
        about = {"shape": subject._asdict()} if isinstance(subject, Shape) else {"model": subject}
        for name, job in cases:
            for row in _rows(job):
                rows.append(about | {"case": name} | row)
                print(_line(rows[-1]), file=log, flush=True)
    misses = sum(not row["passed"] for row in rows)
    print(f"\n{len(rows) - misses} passed, {misses} failed", file=log)
    if on_trial and not misses:
        line = f'tvai_mca.register_family("{on_trial}", tvai_mca.Family())'
        print(f"This type of model is new to us. Before you load it, call\n    {line}", file=log)
    give_json(options, machine | {"passed": not misses, "cases": rows})
    return int(misses > 0)


def _operator_cases(
    shape: Shape, device: torch.device, dtype: torch.dtype, backend: str | None
) -> Cases:
    def check(kind: str, *features: str) -> list[Parity]:
        return Problem(kind, features, shape, device, dtype).check(backend)

    return ((name, functools.partial(check, *case)) for name, case in _CASES.items())


def _register_on_trial(name: str) -> str | None:
    """Let a model of an unknown type load, and return that type."""
    from transformers import PreTrainedConfig

    try:
        kind = PreTrainedConfig.get_config_dict(name)[0].get("model_type")
    except OSError:  # an adapter has no config; any other reason is reported when the model loads
        return None
    if kind is None or kind in FAMILIES or kind in REFUSED:
        return None
    register_family(kind, Family())
    return kind


def _model_cases(options: Namespace, device: torch.device, dtype: str) -> Cases:
    from tvai_mca.cli.model import open_model, picture  # which import transformers
    from tvai_mca.eval.captions import PROMPT
    from tvai_mca.testing.models import ModelCheck

    assistant = open_model(options.model, dtype, device, tiles=False)
    inputs = assistant.encode([picture(None)] * 2, [PROMPT, "What is this?"])
    return iter(ModelCheck(assistant.model, inputs, options.backend).cases().items())


def _rows(job: Callable[[], Sequence[Parity]]) -> list[dict[str, Any]]:
    """A case that cannot run fails with its reason, and the others go on. JSON has no NaN."""
    try:
        parities = job()
    except Exception as error:
        return [{"passed": False, "failure": first_line(error)}]
    return [
        {
            "result": parity.name,
            "error": parity.error if math.isfinite(parity.error) else None,
            "allowed": parity.allowed if math.isfinite(parity.allowed) else None,
            "passed": parity.passed,
        }
        for parity in parities
    ]


def _line(row: dict[str, Any]) -> str:
    if "failure" in row:
        return f"{row['case']:<24}FAILED: {row['failure']}"
    numbers = ("not finite" if row[n] is None else f"{row[n]:.2e}" for n in ("error", "allowed"))
    return _LINE.format(row["case"], row["result"], *numbers, "ok" if row["passed"] else "FAILED")

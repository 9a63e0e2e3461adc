"""`tvai-mca describe`: one picture's caption from the stock model and from ours."""

import textwrap
import time
from argparse import Namespace
from typing import Any

from tvai_mca.cli.model import load, picture, summary
from tvai_mca.eval.assistant import Assistant
from tvai_mca.hf.config import NAME, configure
from tvai_mca.ops import choose_backend


class _Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def run(options: Namespace) -> None:
    image, (assistant, settings) = picture(options.image), load(options)
    device = assistant.model.device
    model, inputs = assistant.model, assistant.encode([image], [options.prompt])
    dtype = str(assistant.dtype).removeprefix("torch.")
    print(f"model:    {options.model}, {dtype} on {device}")
    print(f"settings: {summary(settings)}")
    print(f"backend:  {choose_backend(settings.backend, device)}", flush=True)
    if device.type == "cuda":
        assistant.generate(inputs, 3)  # compiles the kernels
    ours = _caption(assistant, inputs, options.max_new_tokens)
    plain = configure(model, **vars(assistant.stock(settings)))
    if not plain.mca:  # only our attention applies the positions that a checkpoint was saved with
        model.set_attn_implementation({"text_config": "sdpa"})
    kind = f"{plain.positions} positions" if plain.mca else "sdpa"
    stock = _caption(assistant, inputs, options.max_new_tokens)
    print(f"\nstock ({kind}){stock}\n\nTVAI ({NAME}){ours}")


def _caption(assistant: Assistant, inputs: dict[str, Any], new_tokens: int) -> str:
    clock = _Clock()
    (text,) = assistant.decode(assistant.generate(inputs, new_tokens, streamer=clock).sequences)
    _, *times = clock.times
    speed = f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if len(times) > 1 else ""
    lines = (textwrap.fill(line, 96) for line in text.splitlines())
    return f": {len(times)} tokens{speed}\n" + textwrap.indent("\n".join(lines), "  ")

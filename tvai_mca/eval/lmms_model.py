"""A model for lmms-eval's generation tasks on images, such as MME, MMBench and POPE."""

import itertools
from typing import Any

import torch
from accelerate import Accelerator
from lmms_eval.api.model import lmms
from lmms_eval.protocol import ChatMessages
from tqdm.auto import tqdm

from tvai_mca.eval.assistant import Assistant
from tvai_mca.hf.config import configure
from tvai_mca.method.settings import parse_layers

_AUTO_BATCH_SIZE = 8
# The options of a task that change greedy decoding.
_PASSED_ON = ("min_new_tokens", "repetition_penalty", "no_repeat_ngram_size")


class TvaiModel(lmms):
    """`--model_args` takes `pretrained`, `dtype`, `tiles` and the keywords of `configure`."""

    is_simple = False

    def __init__(
        self,
        pretrained: str,
        dtype: str = "auto",
        tiles: bool = False,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        device: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.accelerator = Accelerator(cpu=device == "cpu")
        self._rank = self.accelerator.process_index
        self._world_size = self.accelerator.num_processes
        self.device = self.accelerator.device
        if device not in (None, "auto", self.device.type):
            if self._world_size > 1:
                raise ValueError(f"each process has its own device, so leave out device={device}")
            self.device = torch.device(device)
        if str(batch_size).startswith("auto"):
            batch_size = max_batch_size or _AUTO_BATCH_SIZE
        self.batch_size = min(int(batch_size), int(max_batch_size or batch_size))
        for name in settings.keys() & {"text_layers", "image_layers"}:
            # lmms-eval splits its arguments at commas outside brackets and quotes, and keeps those.
            settings[name] = parse_layers(str(settings[name]).strip("[]\"'").replace(" ", ""))
        self.assistant = Assistant(pretrained, dtype, self.device, tiles)
        configure(self.assistant.model, **settings)

    def generate_until(self, requests: list[Any]) -> list[str]:
        answers: list[str] = []
        with tqdm(total=len(requests), unit="answer", disable=self.rank > 0) as progress:
            for options, group in itertools.groupby(requests, lambda request: request.args[2]):
                alike = list(group)
                for first in range(0, len(alike), self.batch_size):
                    answers += self._answer(alike[first : first + self.batch_size], options)
                    progress.update(len(answers) - progress.n)
        return answers

    def _answer(self, requests: list[Any], options: dict[str, Any]) -> list[str]:
        samples = options.get("temperature", options.get("do_sample"))
        if samples or options.get("num_beams", 1) > 1:
            raise ValueError("the tvai_mca model decodes greedily, and this task asks for more")
        conversations = []
        for _, to_messages, _, document, task, split in (request.args for request in requests):
            messages = to_messages(self.task_dict[task][split][document])
            conversations.append(ChatMessages(messages=messages).to_hf_messages())
        inputs = self.assistant.encode_chats(conversations)
        passed = {name: options[name] for name in _PASSED_ON if name in options}
        output = self.assistant.generate(inputs, options.get("max_new_tokens", 512), **passed)
        until = options.get("until") or []
        return [_before(text, until) for text in self.assistant.decode(output.sequences)]

    def loglikelihood(self, requests: list[Any]) -> Any:
        raise NotImplementedError("TVAI defines scores for generated tokens only")

    def generate_until_multi_round(self, requests: list[Any]) -> Any:
        raise NotImplementedError("the tvai_mca model does not take tasks of several rounds")


def _before(text: str, until: str | list[str]) -> str:
    """lmms-eval gives a blank line to every task that names no stop, so that one stops nothing."""
    for stop in [until] if isinstance(until, str) else until:
        if stop not in ("", "\n\n"):
            text = text.partition(stop)[0]
    return text

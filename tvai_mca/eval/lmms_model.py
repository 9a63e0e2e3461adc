"""A model for lmms-eval's generation tasks on images, such as MME, MMBench and POPE."""

import itertools
from typing import Any

from accelerate import Accelerator
from lmms_eval.api.model import lmms
from lmms_eval.protocol import ChatMessages
from tqdm.auto import tqdm

from tvai_mca.eval.assistant import Assistant
from tvai_mca.hf.settings import configure, parse_layers


class TvaiModel(lmms):
    """`--model_args` takes `pretrained`, `dtype`, `tiles` and the keywords of `configure`."""

    is_simple = False

    def __init__(
        self,
        pretrained: str,
        dtype: str = "auto",
        tiles: bool = False,
        batch_size: int | str = 1,
        device: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.accelerator = Accelerator(cpu=device == "cpu")
        self.device, self.batch_size = self.accelerator.device, int(batch_size)
        self._rank, self._world_size = (
            self.accelerator.process_index,
            self.accelerator.num_processes,
        )
        for name in settings.keys() & {"text_layers", "image_layers"}:
            settings[name] = parse_layers(settings[name])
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
        if options.get("temperature") or options.get("num_beams", 1) > 1:
            raise ValueError("the tvai_mca model decodes greedily, and this task asks for more")
        conversations = []
        for _, to_messages, _, document, task, split in (request.args for request in requests):
            messages = to_messages(self.task_dict[task][split][document])
            conversations.append(ChatMessages(messages=messages).to_hf_messages())
        inputs = self.assistant.encode_chats(conversations)
        output = self.assistant.generate(inputs, options.get("max_new_tokens", 512))
        return self.assistant.decode(output.sequences)

    def loglikelihood(self, requests: list[Any]) -> Any:
        raise NotImplementedError("TVAI defines scores for generated tokens only")

    def generate_until_multi_round(self, requests: list[Any]) -> Any:
        raise NotImplementedError("the tvai_mca model does not take tasks of several rounds")

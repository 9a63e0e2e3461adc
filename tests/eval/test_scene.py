"""A picture is encoded and prefilled once, and every answer equals that of a whole run."""

import dataclasses

import pytest
import torch

from tests.support.devices import DEVICE
from tests.support.models import BOOST, TVAI, assert_close, keywords, ours, with_mca, with_tables
from tvai_mca.benchmarks.tiny_models import IMAGE, PAD, make_batch
from tvai_mca.eval import scene as scenes
from tvai_mca.eval.assistant import Assistant
from tvai_mca.eval.scene import Ask, Scene
from tvai_mca.method.settings import Settings


class TinyAssistant(Assistant):
    """A picture is the start of a tiny batch's prompt, and each letter of a prompt is a token."""

    def __init__(self, family):
        self.family, self.model, self._splits = family, ours(family), {}
        self.model.generation_config.suppress_tokens = [PAD, *range(IMAGE, 64)]
        self.model.generation_config.cache_implementation = "static"
        self.processor = self.tokenizer = self
        self.pad_token_id, self.encodings = PAD, 0

    def encode(self, pictures, prompts):
        self.encodings += isinstance(pictures[0], str)
        batch = make_batch(self.family, *(p if isinstance(p, str) else "1I" for p in pictures))
        tails = [[5, *(2 + ord(letter) % 50 for letter in prompt)] for prompt in prompts]
        rows = [
            scenes._extended({k: x[[i]] for k, x in scenes._per_token(batch).items()}, [tail], PAD)
            for i, tail in enumerate(tails)
        ]
        for name in rows[0]:
            own = [row[name][0] for row in rows]
            batch[name] = torch.nn.utils.rnn.pad_sequence(own, True, padding_side="left")
        return batch


@pytest.mark.parametrize("family", ["llava", "gemma4", "qwen3_vl", "qwen3_5", "paligemma"])
def test_answers_and_logits_equal_those_of_whole_runs(family, monkeypatch):
    monkeypatch.setattr(scenes, "load_picture", str)
    assistant, pictures = TinyAssistant(family), ["9I", "2I"]
    asks = [Ask(1, "one"), Ask(0, "two"), Ask(1, "a longer one"), Ask(0, "six")]
    method = with_tables(with_mca(BOOST) if family == "llava" else BOOST, family)
    boost = Settings(**keywords(method))
    scene = Scene(assistant, pictures, boost.positions)
    contrast = dataclasses.replace(boost, gamma=TVAI.gamma)
    answers = [scene.answers(asks, settings, 12) for settings in (boost, contrast)]
    cut = [answer[: 3 * n + 1] for n, answer in enumerate(answers[0])]
    logits = scene.logits(asks, cut, boost)
    assert (assistant.encodings == 1) == (family != "paligemma")

    for n, ask in enumerate(asks):
        inputs = assistant.encode([pictures[ask.entry]], [ask.prompt])
        for settings, own in zip((contrast, boost), reversed(answers), strict=True):
            whole = assistant.generate(inputs, 12, tvai=vars(settings), output_logits=True)
            assert own[n] == whole.sequences[0].tolist()
        assert_close(logits[n], torch.cat(whole.logits)[: len(cut[n])].to(DEVICE))

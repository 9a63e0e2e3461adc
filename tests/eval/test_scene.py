"""A picture is encoded and prefilled once, and every answer equals that of a whole run."""

import dataclasses

import pytest
import torch

from tests.support.devices import DEVICE
from tests.support.models import BOOST, TVAI, assert_close, keywords, ours, with_mca, with_tables
from tvai_mca.benchmarks.tiny_models import IMAGE, PAD, make_batch
from tvai_mca.eval import scene as scenes
from tvai_mca.eval import tower
from tvai_mca.eval.assistant import Assistant
from tvai_mca.eval.coco import seed_of
from tvai_mca.eval.engine import Ask, BadPictureError, Order, Sampling
from tvai_mca.eval.scene import Scene
from tvai_mca.eval.transformers_engine import TransformersEngine
from tvai_mca.method.settings import Settings


class TinyAssistant(Assistant):
    """A picture is the start of a tiny batch's prompt, and each letter of a prompt is a token."""

    def __init__(self, family):
        self.family, self.model, self._splits = family, ours(family), {}
        self.model.generation_config.suppress_tokens = [PAD, *range(IMAGE, 64)]
        self.model.generation_config.cache_implementation = "static"
        self.processor = self.tokenizer = self
        self.pad_token_id, self.encodings = PAD, 0

    def decode(self, tokens):
        return list(map(str, tokens))

    def encode(self, pictures, prompts):
        self.encodings += isinstance(pictures[0], str)
        batch = make_batch(self.family, *(p if isinstance(p, str) else "1I" for p in pictures))
        tails = [[5, *(2 + ord(letter) % 50 for letter in prompt)] for prompt in prompts]
        rows = [
            scenes.extended({k: x[[i]] for k, x in scenes._per_token(batch).items()}, [tail], PAD)
            for i, tail in enumerate(tails)
        ]
        for name in rows[0]:
            own = [row[name][0] for row in rows]
            batch[name] = torch.nn.utils.rnn.pad_sequence(own, True, padding_side="left")
        return batch


@pytest.mark.parametrize("family", ["llava", "gemma4", "qwen3_vl", "qwen3_5", "paligemma"])
def test_answers_and_logits_equal_those_of_whole_runs(family):
    assistant, pictures = TinyAssistant(family), ["9I", "2I"]
    asks = [Ask(1, "one"), Ask(0, "two"), Ask(1, "a longer one"), Ask(0, "six")]
    method = with_tables(with_mca(BOOST) if family == "llava" else BOOST, family)
    boost = Settings(**keywords(method))
    scene = Scene(assistant, pictures, boost.positions, load=str)
    contrast = dataclasses.replace(boost, gamma=TVAI.gamma)
    ways = (contrast, Sampling(4, num_beams=2)), (contrast, Sampling(12)), (boost, Sampling(12))
    answers = [[own.tokens for own in scene.answers(asks, *way)] for way in ways]
    cut = [answer[: 3 * n + 1] for n, answer in enumerate(answers[-1])]
    logits = scene.logits(asks, cut, boost)
    assert (assistant.encodings == 1) == (family != "paligemma")

    for n, ask in enumerate(asks):
        inputs = assistant.encode([pictures[ask.entry]], [ask.prompt])
        for (settings, sampling), own in zip(ways, answers, strict=True):
            options = {"tvai": vars(settings), "num_beams": sampling.num_beams}
            whole = assistant.generate(inputs, sampling[0], output_logits=True, **options)
            assert own[n] == whole.sequences[0].tolist()
        assert_close(logits[n], torch.cat(whole.logits)[: len(cut[n])].to(DEVICE))


@pytest.mark.parametrize("family", ["llava", "paligemma"])
def test_the_tower_runs_once_for_all_arms_and_questions(family, monkeypatch):
    assistant, pictures = TinyAssistant(family), {"a": "9I", "b": "2I"}
    asks = [Ask(0, "one"), Ask(0, "a longer one"), Ask(1, "two"), Ask(1, "six")]
    arms = [Settings(**keywords(TVAI))]
    if family == "llava":
        arms.append(Settings(**keywords(with_mca(BOOST))))
    orders = [Order(asks, settings, Sampling(4)) for settings in arms]
    expected = [
        [own.tokens for own in Scene(assistant, [*pictures.values()], None, str).answers(*order)]
        for order in orders
    ]
    monkeypatch.setattr(tower, "_PIECE", 1)
    tower.run_in_pieces(assistant.model)
    sizes, mlp = [], assistant.model.get_encoder("image").encoder.layers[0].mlp
    mlp.register_forward_hook(lambda module, args, output: sizes.append(len(output)))
    answers = TransformersEngine(assistant).answer(pictures, orders)
    assert [[own.tokens for own in part] for part in answers] == expected
    assert sizes == [1, 1]


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.5}, {"repetition_penalty": 1.5}],
    ids=str,
)
def test_each_row_is_sampled_as_transformers_samples_it_alone(options):
    assistant, settings = TinyAssistant("llava"), Settings(**keywords(TVAI) | {"cutoff": 0.3})
    asks = [Ask(0, "one", seed=5), Ask(1, "two", seed=6)]
    scene = Scene(assistant, ["9I", "9I"], "raster", str)
    answers = scene.answers(asks, settings, Sampling(8, temperature=2.0, **options))
    options = {"do_sample": True, "temperature": 2.0, "top_k": 0, "tvai": vars(settings)} | options
    for ask, answer in zip(asks, answers, strict=True):
        inputs = assistant.encode(["9I", "9I"], [ask.prompt] * 2)
        alone = {name: x[[ask.entry]] for name, x in inputs.items()}
        torch.manual_seed(ask.seed)
        assert answer.tokens == assistant.generate(alone, 8, **options).sequences[0].tolist()


def test_pai_and_vcd_run_whole_prompts_and_encode_each_picture_and_its_noise_once():
    assistant, pictures = TinyAssistant("llava"), {"a": "9I", "b": "2I"}
    engine, asks = TransformersEngine(assistant), [Ask(0, "one"), Ask(1, "two")]
    arms = [engine.settings(preset=name, gamma=3, cutoff=0) for name in ("off", "pai", "vcd")]
    expected = []
    for settings in arms:
        torch.manual_seed(seed_of(*pictures))
        inputs = assistant.encode([*pictures.values()], ["one", "two"])
        expected.append(assistant.generate(inputs, 4, tvai=vars(settings)).sequences.tolist() * 2)
    assert expected[0] != expected[1] != expected[2]
    calls = []
    assistant.model.get_encoder("image").encoder.register_forward_hook(lambda *_: calls.append(1))
    answers = engine.answer(pictures, [Order(asks * 2, own, Sampling(4)) for own in arms])
    assert [[own.tokens for own in part] for part in answers] == expected
    assert len(calls) == 2


def test_a_picture_that_the_processor_refuses_is_named(monkeypatch):
    assistant = TinyAssistant("llava")
    encode = assistant.encode

    def picky(pictures, prompts):
        if "thin" in pictures or "bad" in prompts:
            raise ValueError("no")
        return encode(pictures, prompts)

    monkeypatch.setattr(assistant, "encode", picky)
    with pytest.raises(BadPictureError, match="thin: the processor refuses it"):
        Scene(assistant, ["9I", "thin"], "raster", str)
    with pytest.raises(ValueError, match=r"^no$"):
        Scene(assistant, ["9I"], None, str).answers([Ask(0, "bad")], Settings(), Sampling(1))

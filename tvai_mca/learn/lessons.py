"""One round's teaching on some photos: the model's own captions, and questions about objects."""

import collections
import functools
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tvai_mca.eval.assistant import Assistant
from tvai_mca.eval.engine import Ask, Sampling
from tvai_mca.eval.labels import Labels, Photo
from tvai_mca.eval.question_files import question
from tvai_mca.eval.scene import Scene
from tvai_mca.learn import losses, prompts
from tvai_mca.learn.names import Names, spell
from tvai_mca.method.settings import Settings

PHOTOS_PER_STEP = 4
# Captions are drawn among the likeliest tokens, down to this share of the best one's probability.
_CHOICES, _LEAST_SHARE = 16, 0.1


class Lesson(NamedTuple):
    """The photos of one step, each with what the model wrote of it."""

    scene: Scene
    photos: list[Photo]
    asks: list[Ask]
    captions: list[list[int]]


class Teacher:
    """`stock` are the settings that captions should stay close to."""

    def __init__(
        self, assistant: Assistant, labels: Labels, stock: Settings, prompt: str, new_tokens: int
    ) -> None:
        self.assistant, self.stock, self.new_tokens = assistant, stock, new_tokens
        tokenizer, self.device = assistant.processor.tokenizer, assistant.model.device
        self.names = Names(labels.vocabulary, tokenizer)
        self.ends = assistant.end_tokens or [tokenizer.eos_token_id]
        self.prompts = [own for other in prompts.CAPTIONS for own in (prompt, other)]
        self.frequency = collections.Counter(
            name for photo in labels.photos for name in photo.objects
        )
        self.yes, self.no = (
            self._tensor(sorted({run[0] for run in spell(tokenizer, word)}))
            for word in ("yes", "no")
        )

    def lessons(
        self,
        scene: Scene,
        photos: Sequence[Photo],
        settings: Settings,
        turn: int,
        rng: random.Random,
    ) -> Iterator[Lesson]:
        """Let the model caption the scene's photos. `turn` picks the prompt."""
        asks = [Ask(entry, self.prompts[turn % len(self.prompts)]) for entry in range(len(photos))]
        draw = functools.partial(_draw, torch.Generator().manual_seed(rng.getrandbits(32)))
        answers = scene.answers(asks, settings, Sampling(self.new_tokens), draw)
        captions = [answer.tokens for answer in answers]
        order = sorted(range(len(photos)), key=lambda entry: len(captions[entry]))  # less padding
        for first in range(0, len(order), PHOTOS_PER_STEP):
            own = order[first : first + PHOTOS_PER_STEP]
            yield Lesson(
                scene, [photos[i] for i in own], [asks[i] for i in own], [captions[i] for i in own]
            )

    def teach(
        self, lesson: Lesson, settings: Settings, charges: losses.Charges, rng: random.Random
    ) -> None:
        """Add the lesson's gradient to the tables in `settings`."""
        scene, photos, asks, captions = lesson
        with torch.no_grad():
            stock = scene.logits(asks, captions, self.stock)
        logits = scene.logits(asks, captions, settings)
        gradients: list[Tensor] = []
        for own, theirs, caption, photo in zip(logits, stock, captions, photos, strict=True):
            # One caption at a time, because the loss makes several float32 copies of its logits.
            own = own.detach().requires_grad_()
            loss = losses.caption_loss(own, theirs, self._marks(caption, photo), charges)
            gradients += torch.autograd.grad(loss, own)
        torch.autograd.backward(logits, gradients)

        pairs = zip(asks, photos, strict=True)
        asked = [(ask.entry, *own) for ask, photo in pairs for own in self._questions(photo, rng)]
        logits = scene.logits([Ask(*own[:2]) for own in asked], [[0]] * len(asked), settings)
        present = self._tensor([own[2] for own in asked])
        losses.question_loss(torch.cat(logits), present, self.yes, self.no).backward()

    def _marks(self, caption: list[int], photo: Photo) -> losses.Marks:
        good, bad = self.names.marks(caption, photo.objects)
        marks = self.names.tokens, good, bad, losses.repeats(caption), torch.tensor(self.ends)
        return losses.Marks._make(x.to(self.device) for x in marks)

    def _questions(self, photo: Photo, rng: random.Random) -> Iterator[tuple[str, bool]]:
        """One about a present object, and one about an absent one, the more likely if common."""
        absent = [name for name in self.names.classes if name not in photo.objects]
        if photo.objects:
            yield question(rng.choice(sorted(photo.objects)), rng.choice(prompts.QUESTIONS)), True
        if absent:
            (name,) = rng.choices(absent, [1 + self.frequency[own] for own in absent])
            yield question(name, rng.choice(prompts.QUESTIONS)), False

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self.device)


def _draw(generator: torch.Generator, input_ids: Tensor, scores: Tensor) -> Tensor:
    """Make greedy decoding sample, from a generator of our own."""
    best, tokens = scores.topk(min(_CHOICES, scores.shape[1]))
    noise = -torch.empty(best.shape).exponential_(generator=generator).log().to(best)
    noisy = (best + noise).masked_fill(best < best[:, :1] + math.log(_LEAST_SHARE), -math.inf)
    return torch.full_like(scores, -math.inf).scatter_(1, tokens, noisy)

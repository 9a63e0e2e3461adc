"""Scoring settings on labelled photos: captions, questions, and a prompt that was not taught."""

import dataclasses
from collections.abc import Mapping

from tvai_mca.eval import captions, questions
from tvai_mca.eval.job import Item, Job
from tvai_mca.eval.labels import Labels, Photo
from tvai_mca.eval.question_files import pope_objects, question
from tvai_mca.eval.tally import Tally
from tvai_mca.learn.prompts import UNTAUGHT
from tvai_mca.method.settings import Settings

_ANSWER_TOKENS = 8


@dataclasses.dataclass(frozen=True)
class Exam:
    """Unless it is `whole`, an exam has only the captions under `prompt`."""

    labels: Labels
    prompt: str
    drop_repeats: bool
    whole: bool

    def tallies(self, job: Job, arms: Mapping[str, Settings]) -> dict[str, dict[str, Tally]]:
        """By a title for each part of the exam, each arm's tally."""
        photos, vocabulary = self.labels
        titles = {self.prompt: f'"{self.prompt}"'}
        if self.whole:
            titles.setdefault(UNTAUGHT, f'"{UNTAUGHT}" (not taught)')
        quiz = self._quiz() if self.whole else []
        items = [_item(photo, prompt) for prompt in titles for photo in photos]
        items += [_item(photo, text, _ANSWER_TOKENS) for photo, text, _ in quiz]
        rows = job.rows(items, arms)
        answers = {arm: (row.text(job.field) for row in own) for arm, own in rows.items()}

        truth, parts = [photo.objects for photo in photos], {}
        for title in titles.values():
            parts[title] = {
                arm: captions.tally(
                    [next(own) for _ in photos], truth, vocabulary, self.drop_repeats
                )
                for arm, own in answers.items()
            }
        if quiz:
            ids, labels = [photo.id for photo, _, _ in quiz], [label for _, _, label in quiz]
            parts[f"{len(quiz)} yes-or-no questions"] = {
                arm: questions.tally([*own], labels, ids, "official")
                for arm, own in answers.items()
            }
        return parts

    def _quiz(self) -> list[tuple[Photo, str, str]]:
        """POPE's adversarial questions, each with its photo and its answer."""
        photos, vocabulary = self.labels
        pick = pope_objects([p.objects for p in photos], vocabulary.names, "adversarial", seed=0)
        return [(p, question(name), label) for p in photos for name, label in pick(p.id, p.objects)]


def _item(photo: Photo, prompt: str, new_tokens: int | None = None) -> Item:
    row = {"id": f"{photo.id} {prompt}", "image_id": photo.id, "prompt": prompt}
    return Item(row, photo.path, prompt, new_tokens)

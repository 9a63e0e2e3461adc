"""Scoring settings on labelled photos: captions, questions, and a prompt that was not taught."""

from collections.abc import Mapping, Sequence

from tvai_mca.eval import captions, questions
from tvai_mca.eval.labels import Labels
from tvai_mca.eval.question_files import pope_objects, question
from tvai_mca.eval.runner import Item, Job
from tvai_mca.eval.tally import Tally
from tvai_mca.learn.prompts import UNTAUGHT
from tvai_mca.method.settings import Settings

_ANSWER_TOKENS = 8


def examine(
    job: Job,
    labels: Labels,
    arms: Mapping[str, Settings],
    prompt: str,
    drop_repeats: bool,
    whole: bool,
) -> dict[str, dict[str, Tally]]:
    """By a title for each part of the exam, each arm's tally. Unless `whole`, it has one part."""
    photos = labels.photos
    prompts = dict.fromkeys([prompt, UNTAUGHT] if whole else [prompt])
    asked = [(photo, text, None) for text in prompts for photo in photos]
    pick = pope_objects([p.objects for p in photos], labels.vocabulary.names, "adversarial", seed=0)
    quiz = [
        (p, question(name), label) for p in photos for name, label in pick(p.id, p.objects)
    ] * whole
    items = [
        Item(
            {"id": f"{p.id} {text}", "image_id": p.id, "prompt": text},
            p.path,
            text,
            _ANSWER_TOKENS if label else None,
        )
        for p, text, label in [*asked, *quiz]
    ]
    answers, truth = job.answers(items, arms), [photo.objects for photo in photos]

    def of_captions(texts: Sequence[str]) -> Tally:
        return captions.tally(texts, truth, labels.vocabulary, drop_repeats)

    parts = {
        f'"{text}"' + (" (not taught)" if text != prompt else ""): {
            arm: of_captions(own[n * len(photos) :][: len(photos)]) for arm, own in answers.items()
        }
        for n, text in enumerate(prompts)
    }
    if quiz:
        ids, truths = [photo.id for photo, _, _ in quiz], [label for _, _, label in quiz]
        parts[f"{len(quiz)} yes-or-no questions"] = {
            arm: questions.tally(own[len(asked) :], truths, ids, "official")
            for arm, own in answers.items()
        }
    return parts

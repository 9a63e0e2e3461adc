"""`tvai-mca eval`: the stock model beside TVAI, on CHAIR or POPE."""

from argparse import Namespace
from collections.abc import Sequence

from accelerate import PartialState

from tvai_mca.cli.jobs import load_for, make_job
from tvai_mca.cli.model import summary
from tvai_mca.cli.tables import print_scores
from tvai_mca.eval import captions, questions
from tvai_mca.eval.coco import Coco
from tvai_mca.eval.objects import load_vocabulary
from tvai_mca.eval.question_files import build_questions, read_questions
from tvai_mca.eval.results import Results
from tvai_mca.eval.runner import Item
from tvai_mca.eval.tally import Tally
from tvai_mca.method.settings import Settings

Outcome = tuple[str, Settings, dict[str, Tally]]


def run(options: Namespace) -> None:
    size, settings, tallies = (_chair if options.task == "chair" else _pope)(options)
    if PartialState().is_main_process:
        print(f"{options.model} on {size}\n{summary(settings)}\n")
        print_scores(tallies)


def _chair(options: Namespace) -> Outcome:
    coco = Coco(options.coco, options.split)
    images, vocabulary = (
        coco.sample(options.images, options.seed),
        load_vocabulary(options.synonyms),
    )
    truth = [coco.truth(image, vocabulary) for image in images]
    items = [Item({"image_id": i}, coco.path(coco.files[i]), options.prompt) for i in images]

    def score(texts: Sequence[str]) -> Tally:
        return captions.tally(texts, truth, vocabulary, options.drop_repeats)

    score([""] * len(images))  # finds a fault in the truth before any model loads
    assistant, settings = load_for(options, options.output)
    run = {"task": "chair", "prompt": options.prompt, "images": images}
    job = make_job(options, assistant, Results(options.output, "image_id"), "caption", **run)
    answers = job.answers(items, {"stock": assistant.stock(settings), "tvai": settings})
    return f"{len(images)} images", settings, {arm: score(own) for arm, own in answers.items()}


def _pope(options: Namespace) -> Outcome:
    coco = Coco(options.coco, options.split)
    if options.questions is None:
        asked = build_questions(coco, options.negatives, options.images, options.seed)
    else:
        asked = read_questions(options.questions)
        kept = set(list(dict.fromkeys(q.image for q in asked))[: options.images])
        asked = [q for q in asked if q.image in kept]
    rows = [
        {"question_id": q.id, "image": q.image, "text": q.text, "label": q.label} for q in asked
    ]
    items = [Item(row, coco.path(q.image), q.text) for q, row in zip(asked, rows, strict=True)]
    assistant, settings = load_for(options, options.output)
    results = Results(options.output, "question_id")
    job = make_job(options, assistant, results, "answer", task="pope", questions=asked)
    answers = job.answers(items, {"stock": assistant.stock(settings), "tvai": settings})
    labels, images = [q.label for q in asked], [q.image for q in asked]
    tallies = {arm: questions.tally(a, labels, images, options.rule) for arm, a in answers.items()}
    return f"{len(asked)} questions about {len(set(images))} images", settings, tallies

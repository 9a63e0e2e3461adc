"""`tvai-mca score`: CHAIR or POPE for files that exist already."""

from argparse import Namespace

from tvai_mca.cli.tables import print_scores
from tvai_mca.eval import captions, questions
from tvai_mca.eval.coco import Coco
from tvai_mca.eval.objects import load_vocabulary
from tvai_mca.eval.question_files import match_answers, read_questions
from tvai_mca.eval.records import Record, read_records


def run(options: Namespace) -> None:
    records = read_records(*options.files)
    if options.task == "pope":
        asked = read_questions(options.questions)
        labels, images = [q.label for q in asked], [q.image for q in asked]
        tally = questions.tally(match_answers(asked, records), labels, images, options.rule)
        print(f"{len(asked)} answers, {options.rule} rule")
    else:
        vocabulary = load_vocabulary(options.synonyms)
        coco = options.coco and Coco(options.coco, options.split)
        truth = [coco.truth(r.id("image_id"), vocabulary) if coco else _truth(r) for r in records]
        texts = [record.text("caption") for record in records]
        tally = captions.tally(texts, truth, vocabulary, options.drop_repeats)
        print(f"{len(records)} captions of {len({r.id('image_id') for r in records})} images")
    print_scores({"score": tally})


def _truth(record: Record) -> set[str]:
    names = record.get("truth")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f'{record.origin} has no "truth" list of class names; give --coco')
    return {name.strip().lower() for name in names}

"""Captions that another program wrote, and the truth to hold them to."""

from collections.abc import Iterable
from typing import NamedTuple

from tvai_mca.eval.coco import Coco, image_id
from tvai_mca.eval.objects import Vocabulary
from tvai_mca.eval.records import Id, Record

IMAGE_KEYS = ("image_id", "image", "file_name")
_TRUTH = ("truth", "mscoco_gt_words")


class Captioned(NamedTuple):
    image: Id
    text: str
    truth: set[str]


def read_captions(
    records: Iterable[Record], coco: Coco | None, vocabulary: Vocabulary
) -> list[Captioned]:
    """Without `coco`, each record must bring its own truth."""
    found = []
    for record in records:
        named = record.id(*IMAGE_KEYS)
        # "text" comes last, because a file with one of the others keeps its prompt there.
        text = record.text("caption", "answer", "response", "output", "text")
        if coco is None:
            found.append(Captioned(image_id(named), text, _own_truth(record, vocabulary)))
        else:
            image = coco.find(named, record.origin)
            found.append(Captioned(image, text, coco.truth(image, vocabulary)))
    return found


def _own_truth(record: Record, vocabulary: Vocabulary) -> set[str]:
    if not record.has(*_TRUTH):
        raise ValueError(f'{record.origin} has no "truth" list of class names; give --coco')
    key = record.first(*_TRUTH)
    if not isinstance(record[key], list) or not all(isinstance(x, str) for x in record[key]):
        raise record.wrong(key, "a list of class names")
    names = {name.strip().lower() for name in record[key]}
    if unknown := names - vocabulary.names:
        raise ValueError(f"{record.origin} has classes that the synonyms lack: {sorted(unknown)}")
    return names

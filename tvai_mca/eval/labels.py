"""Photos with the objects that are in them: from a COCO folder, or from the user's own file."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tvai_mca.eval.coco import Coco, draw
from tvai_mca.eval.objects import Vocabulary, class_name, load_vocabulary
from tvai_mca.eval.records import Id, Record, as_record, csv_columns, read_records


class Photo(NamedTuple):
    """Every class of the vocabulary that `objects` lacks is taken to be absent."""

    id: Id
    path: Path
    objects: frozenset[str]


class Labels(NamedTuple):
    photos: list[Photo]
    vocabulary: Vocabulary


def from_coco(coco: Coco, synonyms: Path | None, count: int, seed: int) -> Labels:
    vocabulary = load_vocabulary(synonyms).of_classes(coco.classes)
    photos = [
        Photo(i, coco.path(coco.files[i]), frozenset(map(class_name, coco.truth(i, vocabulary))))
        for i in coco.sample(count, seed)
    ]
    return Labels(photos, vocabulary)


def from_file(path: Path, synonyms: Path | None, count: int, seed: int) -> Labels:
    """Records of `image` and `objects`. Those of one image are joined."""
    objects: dict[str, set[str]] = {}
    for record in _read_csv(path) if path.suffix.lower() == ".csv" else read_records(path):
        image = record.text("image").strip()
        if not (path.parent / image).is_file():
            raise ValueError(f"{record.origin}: there is no picture {path.parent / image}")
        objects.setdefault(image, set()).update(filter(None, map(class_name, _names(record))))
    if not (classes := set().union(*objects.values())):
        raise ValueError(f"{path} names no object")
    words = Vocabulary("") if synonyms is None else load_vocabulary(synonyms)
    images = sorted(objects, key=lambda image: draw(seed, image))[:count]
    photos = [Photo(image, path.parent / image, frozenset(objects[image])) for image in images]
    return Labels(photos, words.of_classes(classes))


def _names(record: Record) -> list[str]:
    names = record["objects"]
    if isinstance(names, str):
        return re.split(r"[,;|\n]", names)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise record.wrong("objects", "a list of class names")
    return names


def _read_csv(path: Path) -> Iterable[Record]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
        delimiter, names = csv_columns("".join(lines[:1]), ("image", "objects"), path)
        reader = csv.DictReader(
            lines[1:], names, restval="", delimiter=delimiter, skipinitialspace=True, strict=True
        )
        rows = [as_record(row, f"{path}, line {reader.line_num + 1}") for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a CSV file in UTF-8: {error}") from None
    for row in rows:
        if any(row.get(None) or ()):  # type: ignore[call-overload]
            raise ValueError(f"{row.origin} has too many fields; put its objects in quotes")
    return [row for row in rows if row["image"] or row["objects"]]

"""A COCO-format folder: its images, and what is in them."""

import collections
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

from tvai_mca.eval.objects import Vocabulary
from tvai_mca.eval.records import Record, as_record, read_values

ImageId = int | str


class Coco:
    """Reads `instances_<split>.json` and `captions_<split>.json`, here or under `annotations/`.

    Pictures are looked for in `<split>/`, `images/<split>/`, `images/` and the folder itself.
    `split` may be left out if there is only one.
    """

    def __init__(self, folder: Path, split: str | None = None) -> None:
        pattern = "instances*.json" if split is None else f"instances_{split}.json"
        found = sorted([*folder.glob(pattern), *folder.glob(f"annotations/{pattern}")])
        if not found:
            raise ValueError(f"{folder} has no {pattern}, in itself or in annotations/")
        if len(found) > 1:
            listed = ", ".join(path.name for path in found)
            raise ValueError(f"{folder} has several annotation files ({listed}); give --split")
        self._instances = found[0]
        split = found[0].stem.removeprefix("instances").lstrip("_")
        self._places = [folder / split, folder / "images" / split, folder / "images", folder]

        data = _read(self._instances)
        names = {
            row.id("id"): row.text("name").strip().lower() for row in _rows(data, "categories")
        }
        self.classes = sorted(set(names.values()))
        self.files = {row.id("id"): row.text("file_name") for row in _rows(data, "images")}
        self.labels: dict[ImageId, set[str]] = {image: set() for image in self.files}
        for row in _rows(data, "annotations"):
            if row.id("category_id") not in names or row.id("image_id") not in self.files:
                raise ValueError(f"{row.origin} names a category or an image that is not listed")
            self.labels[row.id("image_id")].add(names[row.id("category_id")])

    @functools.cached_property
    def captions(self) -> dict[ImageId, list[str]]:
        path = self._instances.with_name(self._instances.name.replace("instances", "captions", 1))
        captions = collections.defaultdict(list)
        for row in _rows(_read(path), "annotations"):
            captions[row.id("image_id")].append(row.text("caption"))
        return captions

    def truth(self, image: ImageId, vocabulary: Vocabulary) -> set[str]:
        """The instance labels, and the objects that the reference captions name."""
        if image not in self.labels:
            raise ValueError(f"image {image} has no annotation in {self._instances}")
        return self.labels[image].union(*map(vocabulary.mentions, self.captions[image]))

    def path(self, file_name: str) -> Path:
        for place in self._places:
            if (place / file_name).is_file():
                return place / file_name
        raise FileNotFoundError(f"{file_name} is not in {self._places[-1]} or its image folders")

    def sample(self, count: int, seed: int) -> list[ImageId]:
        """Up to `count` images. The choice depends on the ids and the seed, not on any order."""
        return sorted(self.files, key=lambda image: draw(seed, image))[:count]


def draw(*keys: object) -> bytes:
    """A random sort key that is the same on every machine and in every Python release."""
    return hashlib.sha256(" ".join(map(str, keys)).encode()).digest()


def _read(path: Path) -> Record:
    return as_record(read_values(path)[0], str(path))


def _rows(data: Record, key: str) -> Iterator[Record]:
    if not isinstance(data[key], list):
        raise ValueError(f'{data.origin}: "{key}" must be a list')
    return (as_record(row, f"{data.origin}, {key} {n}") for n, row in enumerate(data[key], 1))

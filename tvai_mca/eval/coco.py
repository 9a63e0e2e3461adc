"""A COCO-format folder: its images, and what is in them."""

import collections
import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from tvai_mca.eval.objects import Vocabulary
from tvai_mca.eval.records import Id, Record, as_records, read_object

_NUMBERED = re.compile(r"(?:COCO_\w+_)?(\d+)(?:\.[a-z]+)?", re.IGNORECASE)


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

        data = read_object(self._instances)
        names = {
            row.id("id"): row.text("name").strip().lower() for row in _rows(data, "categories")
        }
        self.classes = sorted(set(names.values()))
        self.files = {row.id("id"): row.text("file_name") for row in _rows(data, "images")}
        self._by_file = {name: image for image, name in self.files.items()}
        self.labels: dict[Id, set[str]] = {image: set() for image in self.files}
        for row in _rows(data, "annotations"):
            if row.id("category_id") not in names or row.id("image_id") not in self.files:
                raise ValueError(f"{row.origin} names a category or an image that is not listed")
            self.labels[row.id("image_id")].add(names[row.id("category_id")])

    @functools.cached_property
    def captions(self) -> dict[Id, list[str]]:
        path = self._instances.with_name(self._instances.name.replace("instances", "captions", 1))
        if not path.exists():
            raise ValueError(
                f"{path} is missing. CHAIR's truth includes what its reference captions name; "
                'to use the instance labels alone, write {"annotations": []} there.'
            )
        captions = collections.defaultdict(list)
        for row in _rows(read_object(path), "annotations"):
            captions[row.id("image_id")].append(row.text("caption"))
        return captions

    def find(self, named: Id, origin: str) -> Id:
        """The image that an id or a file's name or path stands for."""
        by_file = map(self._by_file.get, (str(named), PureWindowsPath(str(named)).name))
        for image in (named, *by_file, image_id(named)):
            if image in self.files:
                return image
        raise ValueError(f"{origin}: image {named} has no annotation in {self._instances}")

    def truth(self, image: Id, vocabulary: Vocabulary) -> set[str]:
        """The instance labels, and the objects that the reference captions name."""
        return self.labels[image].union(*map(vocabulary.mentions, self.captions[image]))

    def path(self, file_name: str) -> Path:
        for place in self._places:
            if (place / file_name).is_file():
                return place / file_name
        raise FileNotFoundError(f"{file_name} is not in {self._places[-1]} or its image folders")

    def sample(self, count: int, seed: int) -> list[Id]:
        """Up to `count` images. The choice depends on the ids and the seed, not on any order."""
        return sorted(self.files, key=lambda image: draw(seed, image))[:count]


def image_id(named: Id) -> Id:
    """6818 for `val2014/COCO_val2014_000000006818.jpg` and the like; else the file's name."""
    name = PureWindowsPath(str(named)).name  # which takes both kinds of slash
    return int(match[1]) if (match := _NUMBERED.fullmatch(name)) else name


def draw(*keys: object) -> bytes:
    """A random sort key that is the same on every machine and in every Python release."""
    return hashlib.sha256(" ".join(map(str, keys)).encode()).digest()


def seed_of(*keys: object) -> int:
    return int.from_bytes(draw(*keys)[:7])


def _rows(data: Record, key: str) -> Iterable[Record]:
    if not isinstance(data[key], list):
        raise data.wrong(key, "a list")
    return as_records(data[key], f"{data.origin}, {key}")

"""Finding the pictures among the files and folders that a user names."""

import dataclasses
import os
from collections.abc import Collection, Iterable
from pathlib import Path

# Pillow reads no HEIC or JPEG XL by itself. They are listed so that they fail aloud.
_SUFFIXES = "avif bmp gif heic heif jfif jp2 jpe jpeg jpg jxl pbm pgm png pnm ppm tif tiff webp"
SUFFIXES = frozenset(f".{suffix}" for suffix in _SUFFIXES.split())


@dataclasses.dataclass
class Found:
    """`pictures` are absolute and come once each. `others` counts the files passed over."""

    pictures: list[Path] = dataclasses.field(default_factory=list)
    others: int = 0
    errors: list[OSError] = dataclasses.field(default_factory=list)


def find_pictures(places: Iterable[Path], ignored: Collection[Path]) -> Found:
    """A file is taken whatever its name. In a folder, hidden names and `ignored` do not count."""
    found, visited = Found(), set(ignored)

    def search(folder: Path) -> None:
        if folder.resolve() in visited:  # a link may lead back
            return
        visited.add(folder.resolve())
        try:
            names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
        except OSError as error:
            found.errors.append(OSError(f"cannot list the folder {folder}: {error.strerror}"))
            return
        for path in map(folder.joinpath, names):
            if os.path.isdir(path):
                search(path)
            elif path.suffix.lower() in SUFFIXES:
                found.pictures.append(path)
            else:
                found.others += path not in ignored

    for place in places:
        if place.is_dir():
            search(place.resolve())
        elif place.exists():
            found.pictures.append(place.parent.resolve() / place.name)
        else:
            raise FileNotFoundError(f"there is no file or folder {place}")
    found.pictures = list(dict.fromkeys(found.pictures))
    return found

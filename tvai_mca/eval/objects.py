"""Finding the COCO objects that a text mentions, by the rules of Rohrbach et al.'s CHAIR."""

import functools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

SYNONYMS_URL = "https://raw.githubusercontent.com/LisaAnne/Hallucination/master/data/synonyms.txt"
SYNONYMS_SHA256 = "b685537b36fe21b791c87151b96a991ceb582edff19f3da204dcc7a7905502f2"

_WORD = re.compile(r"[^\W_]+(?:-[^\W_]+)*")  # as in the usual scorer, "cat-shaped" names no cat
# Punctuation and line ends are tokens too, so that no name is merged across them. One underscore
# between words stands for a space.
_TOKEN = re.compile(rf"{_WORD.pattern}|[^\w\s]|\n|\b_|_\b|__")
_TRIMMED = re.compile(r"[^\W_](.*[^\W_])?")
_ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub".split()  # noqa: SIM905
# Pairs in which the first word names no object, and what is left of each.
_PAIRS: dict[tuple[str, ...], str] = {
    **{(age, animal): animal for age in ("baby", "adult") for animal in _ANIMALS},
    **{("passenger", vehicle): vehicle for vehicle in ("jet", "train")},
    ("train", "track"): "track",
    ("bow", "tie"): "tie",
}


def words_of(text: str) -> list[str]:
    return _WORD.findall(_folded(text))


def class_name(text: str) -> str:
    return " ".join(words_of(text))


def _tokens_of(text: str) -> tuple[str, ...]:
    return tuple(_TOKEN.findall(_folded(text)))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower()


class Vocabulary:
    """Lines of a class name and its synonyms, separated by commas."""

    def __init__(self, text: str) -> None:
        import inflect

        self._text = text
        self._classes: dict[tuple[str, ...], str | None] = {}
        for line in filter(words_of, text.splitlines()):
            names = [name[0] for part in line.split(",") if (name := _TRIMMED.search(part))]
            self._classes |= dict.fromkeys(map(_tokens_of, names), class_name(names[0]))
        self.names = {name for name in self._classes.values() if name is not None}
        self._classes |= {pair: self._classes.get((rest,)) for pair, rest in _PAIRS.items()}
        self._longest = max(map(len, self._classes))
        # Forming the plurals of known words is safer than guessing singulars: "bus", "skis".
        known = {word for name in self._classes for word in name}
        self._plural = plural = functools.cache(inflect.engine().plural_noun)
        self._singular = {
            form: word for word in sorted(known) for form in (word + "s", plural(word))
        }
        self._singular |= {word: word for word in known}

    def of_classes(self, names: Iterable[str]) -> "Vocabulary":
        """A vocabulary of just these classes. Those that this one has keep their synonyms."""
        kept = set(map(class_name, names))
        vocabulary = Vocabulary("\n".join([self._text, *sorted(kept - self.names)]))
        # The other classes' names stay, so that a "hot dog" is still no dog.
        vocabulary._classes = {k: x if x in kept else None for k, x in vocabulary._classes.items()}
        vocabulary.names = kept
        return vocabulary

    def spellings(self) -> dict[str, str]:
        """Every name of a class, in the singular and in the plural, with its class."""
        return {
            " ".join([*words[:-1], form]): name
            for words, name in self._classes.items()
            for form in (words[-1], self._plural(words[-1]))
            if name is not None and words not in _PAIRS
        }

    def mentions(self, text: str) -> list[str]:
        """The class of each mention, in order and with repeats."""
        return [name for name, _, _ in self._scan(_tokens_of(text))]

    def spans(self, text: str) -> list[tuple[str, tuple[int, int]]]:
        """The class of each mention, with the characters that name it."""
        tokens = list(_TOKEN.finditer(text))
        found = self._scan(_folded(token[0]) for token in tokens)
        return [(name, (tokens[first].start(), tokens[last].end())) for name, first, last in found]

    def _scan(self, tokens: Iterable[str]) -> Iterator[tuple[str, int, int]]:
        """Each mention's class, and its first and last token."""
        words = [self._singular.get(word, word) for word in tokens]
        if "toilet" in words:
            words = ["" if word == "seat" else word for word in words]
        start = 0
        while start < len(words):
            runs = (tuple(words[start : start + n]) for n in range(self._longest, 0, -1))
            name = next((run for run in runs if run in self._classes), ("",))
            if (coco_class := self._classes.get(name)) is not None:
                yield coco_class, start, start + len(name) - 1
            start += len(name)


def load_vocabulary(path: str | os.PathLike[str] | None) -> Vocabulary:
    """From a synonym file; by default that of CHAIR's authors, which is fetched once."""
    path = _fetch() if path is None else Path(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    if "," not in text:
        raise ValueError(f"{path} must have lines of a class name and its synonyms, with commas")
    return _parse(text)


_parse = functools.lru_cache(maxsize=4)(Vocabulary)


def _fetch() -> Path:
    path = Path(torch.hub.get_dir(), "tvai_mca", f"synonyms-{SYNONYMS_SHA256[:16]}.txt")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(SYNONYMS_URL, str(path), SYNONYMS_SHA256, progress=False)
        except (OSError, RuntimeError) as error:
            raise OSError(
                f"could not fetch {SYNONYMS_URL} ({error}); give a copy with --synonyms"
            ) from None
    return path

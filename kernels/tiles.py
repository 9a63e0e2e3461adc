"""Tile sizes: the table that ships, and the winners of `tvai-mca bench --tune` on a user's card.

Both are for 16-bit inputs, and have keys such as "sm90 forward 128": kind, kernel and head size.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import triton

from tvai_mca.files import write_json


class Tiles(NamedTuple):
    """Queries and keys per tile, warps per program, and depth of the load pipeline.

    `registers` is the most that a thread may have (0: no limit). Fewer let more programs share a
    multiprocessor.

    The other fields are for the forward kernel alone. With `late`, it sums each tile's values
    during the next tile's softmax. With `tma`, it loads keys and values by tensor descriptor where
    it can. From `vendor_from` tokens on (0: never), cuDNN takes the plain rows of a causal prefill.
    """

    block_m: int
    block_n: int
    warps: int
    stages: int
    registers: int = 0
    late: bool = False
    tma: bool = False
    vendor_from: int = 0

    def count_m(self, n_queries: int) -> int:
        return -(-n_queries // self.block_m)

    def count_n(self, n_keys: int) -> int:
        return -(-n_keys // self.block_n)

    def options(self) -> dict[str, int]:
        """The compiler's options. Triton 3.10 will not fuse multiply-adds unless it is asked to."""
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        return options | {"maxnreg": self.registers} if self.registers else options

    def __str__(self) -> str:
        parts = [f"{self.block_m}×{self.block_n}, {self.warps} warps, {self.stages} stages"]
        parts += [f"{self.registers} registers"] * (self.registers > 0)
        parts += ["late values"] * self.late + ["TMA"] * self.tma
        parts += [f"cuDNN from {self.vendor_from}"] * (self.vendor_from > 0)
        return ", ".join(parts)


def _from_json(stored: Any) -> dict[str, Tiles]:
    return {key: Tiles(**fields) for key, fields in stored.items()}


SHIPPED_PATH = Path(__file__).resolve().with_name("tiles.json")
SHIPPED = _from_json(json.loads(SHIPPED_PATH.read_bytes()))


def tuned_path(card: str) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("TVAI_MCA_CACHE") or os.path.join(caches, "tvai_mca")
    return Path(folder, re.sub(r"[^\w.]+", "-", f"{card} triton {triton.__version__}.json"))


def load_tuned(card: str) -> dict[str, Tiles]:
    """The winners on this card; none if their file is missing, damaged or stale."""
    try:
        stored = json.loads(tuned_path(card).read_bytes())
        return _from_json(stored["tiles"]) if stored["seal"] == _seal(card, stored["tiles"]) else {}
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return {}


def save_tuned(card: str, winners: Mapping[str, Tiles]) -> None:
    """Add to the winners on this card. Processes that start later use them."""
    stored = {key: tiles._asdict() for key, tiles in {**load_tuned(card), **winners}.items()}
    write_json(tuned_path(card), {"tiles": stored, "seal": _seal(card, stored)})


def _seal(card: str, stored: Any) -> str:
    """A hash of the tiles, and of all that decides whether they fit and are right."""
    digest = hashlib.sha256(json.dumps([card, triton.__version__, stored], sort_keys=True).encode())
    for source in sorted(SHIPPED_PATH.parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()

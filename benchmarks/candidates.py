"""The tiles that the tuner tries, the problems that they must get right, and their compilation."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tvai_mca.benchmarks import compiler
from tvai_mca.benchmarks.cases import SUITES, Case
from tvai_mca.checks import first_line
from tvai_mca.kernels import configs
from tvai_mca.kernels.tiles import SHIPPED, Tiles
from tvai_mca.testing.problems import FEATURES, PAGES, Problem, Shape

# block_m, block_n, warps and stages, in the order of how much the kernel matters.
TILES = {
    "decode": [(16, 64, 4, 3), (16, 128, 4, 2), (16, 64, 4, 2), (16, 32, 4, 4), (16, 128, 8, 3)],
    "forward": [(128, 128, 8, 2), (64, 64, 4, 2), (128, 64, 8, 3), (128, 128, 8, 3),
                (128, 64, 4, 3), (128, 32, 4, 3)],
    "dq": [(128, 64, 8, 2), (64, 64, 4, 2), (128, 32, 8, 3), (128, 128, 8, 2)],
    "dkdv": [(64, 128, 8, 2), (32, 64, 4, 3), (32, 128, 8, 3), (64, 64, 4, 2)],
}  # fmt: skip
# More for the forward kernel on sm_90. A limit on registers lets programs share a multiprocessor.
_SM90 = [
    Tiles(128, 64, 8, 3, late=True),
    Tiles(128, 32, 8, 4, registers=128, late=True),
    Tiles(64, 64, 4, 3, registers=168, late=True),
    Tiles(128, 64, 8, 3, registers=128),
]

# The arguments of a `Problem`: pass, features and shape.
Recipe = tuple[str, Sequence[str], Shape]


class Candidate(NamedTuple):
    """Tiles for one entry of the table, such as "sm90 forward 128"."""

    key: str
    tiles: Tiles

    @property
    def kernel(self) -> str:
        return self.key.split()[1]

    def hardest(self) -> list[Recipe]:
        """Problems with every feature on.

        RoPE and MCA each change the pipeline, and not always to one that takes more shared memory,
        so these go with and without them. Groups of 17 heads take a decode step's taller tile.
        """
        shape = Shape(2, 4, 2, int(self.key.split()[2]), 300)
        unrotated = [feature for feature in FEATURES if feature != "rope"]
        if self.kernel == "decode":
            tall = shape._replace(heads=17, kv_heads=1)
            twins = [("twin", unrotated, s) for s in (shape, tall)]
            return [("decode", FEATURES, tall), *twins, ("twin", [*unrotated, PAGES], shape)]
        kind = "prefill" if self.kernel == "forward" else "training"
        in_order = [feature for feature in unrotated if feature != "mca"]
        sets: list[Sequence[str]] = [FEATURES, unrotated] + [in_order] * self.tiles.tma
        sets += [[*unrotated, PAGES]] * (kind == "prefill")
        return [(kind, features, shape) for features in sets]


class Compiled(NamedTuple):
    """The most shared memory of any variant and the first one's spills, or why there is none."""

    shared_bytes: int = 0
    spills: int = 0
    error: str | None = None


def candidates(key: str) -> list[Candidate]:
    """The shipped tiles first."""
    kind, kernel, _ = key.split()
    tma = (False, True) if kernel == "forward" and kind in ("sm90", "sm100") else (False,)
    sizes = [Tiles(*own) for own in TILES[kernel]] + _SM90 * key.startswith("sm90 forward")
    drawn = (tiles._replace(tma=own) for tiles in sizes for own in tma)
    shipped = SHIPPED[key]._replace(vendor_from=0)
    return [Candidate(key, tiles) for tiles in dict.fromkeys([shipped, *drawn])]


def compile_apart(
    candidate: Candidate, target: str, dtype: torch.dtype, cases: Sequence[Case]
) -> Compiled:
    """Compile the candidate for `cases` and for its hardest problems, into Triton's cache.

    It takes a process of its own, so that many can compile at once and the compiler may abort.
    """
    recipes = [(SUITES[suite][0], SUITES[suite][1:], shape) for suite, shape in cases]
    order = [*candidate, target, str(dtype).removeprefix("torch."), recipes + candidate.hardest()]
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tvai_mca.benchmarks.candidates", json.dumps(order)],
        env=environment | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        why = "".join(f": {line}" for line in done.stderr.splitlines()[-1:])
        return Compiled(error=f"the compiler ended with status {done.returncode}{why}")
    return Compiled(*json.loads(done.stdout.splitlines()[-1]))


def _compile(key: str, fields: list, target: str, dtype: str, recipes: list) -> Compiled:
    candidate = Candidate(key, Tiles(*fields))
    name = f"{candidate.kernel}_kernel"
    # The other kernels are the same for every candidate, so the first compiles them for all.
    only = None if candidate == candidates(key)[0] else name
    try:
        with configs.trying(*candidate), compiler.compile_only(target, only) as kernels:
            for kind, features, shape in recipes:
                place = torch.device("cpu"), getattr(torch, dtype)
                compiler.run_once(Problem(kind, features, Shape(*shape), *place, blank=True))
    except Exception as error:  # some tiles are beyond the compiler
        return Compiled(error=first_line(error))
    own = [kernel for kernel in kernels if kernel.name == name]
    spills = max((loop.spills for loop in compiler.inspect(own[0]).loops), default=0)
    return Compiled(max(kernel.metadata.shared for kernel in own), spills)


if __name__ == "__main__":
    print(json.dumps(_compile(*json.loads(sys.argv[1]))))

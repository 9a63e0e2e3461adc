"""Learning in phases: first to name what is there, then more and more to leave out what is not.

The first raises recall and the others spend it, so a mix of the first and the last table is a dial.
"""

import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import reduce
from torch import Tensor
from tqdm.auto import tqdm

from tvai_mca.eval.labels import Photo
from tvai_mca.eval.runner import own_batches
from tvai_mca.eval.scene import Scene
from tvai_mca.hf.config import active_config, size_of
from tvai_mca.learn.lessons import PHOTOS_PER_STEP, Lesson, Teacher
from tvai_mca.learn.losses import Charges
from tvai_mca.method.settings import Settings

# Each phase's learning rate and charges.
PHASES = (
    (0.05, Charges(absent=0.0, repeat=1.0)),
    (0.035, Charges(absent=2.0, repeat=0.5)),
    (0.035, Charges(absent=4.0, repeat=0.5, found=-0.6)),
)
# Photos that fit in memory together are gone through this many times in each phase.
_ROUNDS = 2


def with_table(stock: Settings, table: Tensor) -> Settings:
    """`table` is (2, layers, heads, 3): the gains and the biases. The first token has no gain."""
    return dataclasses.replace(stock, gains=table[0] * table.new_tensor([1, 1, 0]), biases=table[1])


@dataclasses.dataclass(frozen=True)
class Fit:
    """A *pool* is photos that fit in memory together, prefilled. A *round* captions one and learns.

    look: gives the scene of some pictures, and remembers a pool's worth of them.
    path: where the state is saved after each round. `key` says what it is the state of.
    """

    teacher: Teacher
    pools: Sequence[Sequence[Photo]]
    look: Callable[[tuple[Path, ...]], Scene]
    batch_size: int
    seed: int
    path: Path
    key: str

    def run(self) -> list[Tensor]:
        """Each phase's table. A run that was cut short goes on after its last whole round."""
        repeats = math.ceil(_ROUNDS * len(PHASES) / len(self.pools))
        rounds = [pool for pool in self.pools for _ in range(repeats)]
        phases = [n * len(PHASES) // len(rounds) for n in range(len(rounds))]
        size = size_of(active_config(self.teacher.assistant.model))
        table = torch.zeros(2, *size, 3, device=self.teacher.device, requires_grad=True)
        optimiser = torch.optim.Adam([table])
        state = self._resume(table, optimiser)
        quiet = None if PartialState().is_main_process else True  # None: only on a terminal
        sizes = [len(pool) for pool in rounds]
        done = sum(sizes[: state["rounds"]])
        with tqdm(
            desc="learning", total=sum(sizes), initial=done, unit="photo", disable=quiet
        ) as bar:
            for n in range(state["rounds"], len(rounds)):
                phase = phases[n]
                rng = random.Random(f"{self.seed} {n} {PartialState().process_index}")
                lessons = self._lessons(rounds[n], table.detach(), n, rng)
                rate, charges = PHASES[phase]
                for step, lesson in enumerate(lessons):
                    progress = (n - phases.index(phase) + step / len(lessons)) / phases.count(phase)
                    optimiser.param_groups[0]["lr"] = rate * min(1, 2 * (1 - progress))
                    self._step(lesson, table, optimiser, charges, rng)
                    bar.update(
                        sizes[n] * (step + 1) // len(lessons) - sizes[n] * step // len(lessons)
                    )
                state["tables"][phase] = table.detach().cpu().clone()
                self._save(state | {"rounds": n + 1, "optimiser": optimiser.state_dict()})
        return [state["tables"][phase] for phase in range(len(PHASES))]

    def _lessons(
        self, pool: Sequence[Photo], table: Tensor, n: int, rng: random.Random
    ) -> list[Lesson | None]:
        """This process's, in a drawn order, and None while only other processes have one."""
        settings = with_table(self.teacher.stock, table)
        lessons: list[Lesson] = []
        batches = own_batches(pool, self.batch_size)
        for turn, photos in enumerate(batches):
            scene = self.look(tuple(photo.path for photo in photos))
            # Each round gives a batch the next prompt, and goes on where the batches left off.
            turn += n * (len(batches) | 1) + PartialState().process_index
            lessons += self.teacher.lessons(scene, photos, settings, turn, rng)
        self.teacher.names.observe(itertools.chain.from_iterable(own.captions for own in lessons))
        rng.shuffle(lessons)
        most = sum(
            math.ceil(len(batch) / PHOTOS_PER_STEP)
            for batch in own_batches(pool, self.batch_size, 0)
        )
        return [*lessons, *[None] * (most - len(lessons))]

    def _step(
        self,
        lesson: Lesson | None,
        table: Tensor,
        optimiser: Any,
        charges: Charges,
        rng: random.Random,
    ) -> None:
        gains, biases = (
            own.detach().requires_grad_()
            for own in with_table(self.teacher.stock, table).tables.values()
        )
        if lesson is not None:
            settings = dataclasses.replace(self.teacher.stock, gains=gains, biases=biases)
            self.teacher.teach(lesson, settings, charges, rng)
        gradient = torch.stack(
            [torch.zeros_like(x) if x.grad is None else x.grad for x in (gains, biases)]
        )
        table.grad = reduce(gradient, "sum")
        if table.grad.isfinite().all():  # float16 can overflow, and one such step would spoil all
            optimiser.step()

    def _resume(self, table: Tensor, optimiser: Any) -> dict[str, Any]:
        state = torch.load(self.path, map_location="cpu") if self.path.exists() else {}
        PartialState().wait_for_everyone()
        if state.get("key") != self.key:
            return {"key": self.key, "rounds": 0, "tables": {}}
        table.data.copy_(state["tables"][max(state["tables"])])
        optimiser.load_state_dict(state["optimiser"])
        return state

    def _save(self, state: dict[str, Any]) -> None:
        if PartialState().is_main_process:
            partial = self.path.with_suffix(".partial")
            torch.save(state, partial)
            partial.replace(self.path)

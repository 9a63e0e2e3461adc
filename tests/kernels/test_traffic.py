"""The bytes that a decode step reads, counted in the interpreter."""

import numpy as np
import pytest
import torch

from tests.support.devices import needs_interpreter
from tvai_mca.testing.problems import PAGES, Problem, Shape

pytestmark = needs_interpreter


@pytest.mark.parametrize("kind", ["decode", "twin"])
@pytest.mark.parametrize("features", [["tables"], ["tables", PAGES]], ids=["whole", "paged"])
def test_a_step_reads_little_more_than_the_cache(kind, features, monkeypatch):
    """The keys are split in four here, so the partial results count too."""
    from triton.runtime.interpreter import InterpreterBuilder

    stock, sizes = InterpreterBuilder.create_masked_load, []

    def counting(self, pointers, mask, *args, **kwargs):
        loaded = stock(self, pointers, mask, *args, **kwargs)
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        sizes.append(len(np.unique(used)) * loaded.data.itemsize)
        return loaded

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counting)
    problem = Problem(kind, features, Shape(1, 8, 2, 128, 1300), torch.device("cpu"), torch.half)
    problem.attend(problem.q, problem.k, problem.v, "triton")
    assert 1 < sum(sizes) / (problem.k.nbytes + problem.v.nbytes) <= 1.05

"""Our models and the oracle's under the same method, and comparisons of what they generate."""

import dataclasses
import functools

import pytest
import torch

import tvai_mca
from tvai_mca.benchmarks import two_pass
from tvai_mca.benchmarks.tiny_models import FAMILIES, make_model
from tvai_mca.benchmarks.two_pass import Method
from tvai_mca.hf.compat import CACHE

NAME = "tvai_triton"

# Strong, and different from layer to layer, so that a mistake moves the scores.
TVAI = Method(alpha=0.9, beta=0.6, gamma=1.3, text_layers=(0, 1), image_layers=(1, 2))
BOOST = dataclasses.replace(TVAI, gamma=1.0)
OFF = Method()


def ours(family, method=TVAI, backend=None, **text):
    model = make_model(family, NAME, **text)
    apply(model, method, backend)
    return model


def apply(model, method, backend=None):
    fields = dataclasses.asdict(method)
    scheme = "manhattan" if fields.pop("grids") else "raster"
    tvai_mca.configure(model, **fields, positions=scheme, backend=backend)


@functools.cache
def oracle(family, **text):
    return two_pass.install(make_model(family, **text))


def with_mca(method, family="llava"):
    return dataclasses.replace(method, grids=FAMILIES[family][1])


each_method = pytest.mark.parametrize(
    "method",
    [BOOST, TVAI, with_mca(BOOST), with_mca(TVAI)],
    ids=["boost", "contrast", "mca-boost", "mca-contrast"],
)


def generate(model, batch, new_tokens=5, **options):
    return model.generate(
        **batch,
        max_new_tokens=new_tokens,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )


def cache_of(output):
    return output[CACHE]


def assert_scores(actual, expected):
    """Log-probabilities agree within 1e-4, and the same tokens are cut off."""
    cut = expected.isinf()
    assert torch.equal(actual < -1000, cut)
    torch.testing.assert_close(actual[~cut], expected[~cut], atol=1e-4, rtol=0)


def assert_matches_two_pass(output, reference, batch, method):
    """Each step's scores are those of the two-pass method, given the same tokens."""
    two = two_pass.TwoPass(reference, batch, method)
    new = output.sequences[:, -len(output.logits) :]
    for step, logits in enumerate(output.logits):
        assert_scores(logits if method.gamma != 1 else logits.log_softmax(-1), two(new[:, :step]))


def assert_same(actual, expected, rows=slice(None)):
    """Two runs of ours gave the same tokens and scores; `rows` picks from the first."""
    steps = len(expected.logits)
    assert torch.equal(actual.sequences[rows, -steps:], expected.sequences[:, -steps:])
    for own, other in zip(actual.logits, expected.logits, strict=True):
        assert_scores(own[rows], other.masked_fill(other < -1000, -torch.inf))

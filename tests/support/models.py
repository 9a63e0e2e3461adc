"""Our models and the oracle's under the same method, and comparisons of what they generate."""

import dataclasses
import functools

import pytest
import torch
import transformers

import tvai_mca
from tvai_mca.benchmarks import two_pass
from tvai_mca.benchmarks.tiny_models import FAMILIES, IMAGE, make_config, make_model
from tvai_mca.benchmarks.two_pass import Method
from tvai_mca.hf.compat import CACHE
from tvai_mca.hf.models import families

NAME = "tvai_triton"
OLDEST = transformers.__version__.startswith("5.17.")

# Strong, and different from layer to layer, so that a mistake moves the scores.
TVAI = Method(alpha=0.9, beta=0.6, gamma=1.3, text_layers=(0, 1), image_layers=(1, 2))
BOOST = dataclasses.replace(TVAI, gamma=1.0)
PAI = dataclasses.replace(TVAI, against="no_image")
VCD = dataclasses.replace(TVAI, against="noisy_image")
OFF = Method()
WORDS_ONLY = {"suppress_tokens": list(range(IMAGE, 64))}
SUPPORTED = [name for name in FAMILIES if name in families.FAMILIES]
WITH_MCA = [name for name in SUPPORTED if not isinstance(families.FAMILIES[name].grids, str)]


def ours(family, method=TVAI, backend=None, **text):
    model = make_model(family, NAME, **text)
    apply(model, method, backend)
    return model


def apply(model, method, backend=None):
    tvai_mca.configure(model, **keywords(method), backend=backend)


def keywords(method):
    fields = dict(vars(method))
    scheme = "manhattan" if fields.pop("grids") else "raster"
    return fields | {"positions": scheme}


@functools.cache
def oracle(family, **text):
    return two_pass.install(make_model(family, **text))


def with_mca(method, family="llava"):
    return dataclasses.replace(method, grids=FAMILIES[family][1])


def with_tables(method, family="llava", **text):
    config, generator = make_config(family, **text).get_text_config(), torch.Generator()
    shape = 2, config.num_hidden_layers, config.num_attention_heads, 3
    gains, biases = torch.rand(shape, generator=generator.manual_seed(0)) - 0.5
    return dataclasses.replace(method, gains=gains, biases=2 * biases)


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
        output_scores=True,
        **options,
    )


def cache_of(output):
    return output[CACHE]


def assert_close(actual, expected):
    """Scores agree within 1e-4, and the same tokens are at -inf."""
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def assert_matches_two_pass(output, reference, batch, method, marks=()):
    """Given the same tokens, a greedy run's logits and cut-off are the two-pass method's."""
    two = two_pass.TwoPass(reference, batch, method, marks)
    new = output.sequences[:, -len(output.logits) :]
    for step, (logits, scores) in enumerate(zip(output.logits, output.scores, strict=True)):
        cut = two(new[:, :step]).isinf()
        assert_close(logits, two.logits)
        assert_close(scores, two.logits.masked_fill(cut, -torch.inf))


def assert_same(actual, expected, rows=slice(None)):
    """Two runs gave the same tokens, logits and scores; `rows` picks from the first."""
    steps = len(expected.logits)
    assert torch.equal(actual.sequences[rows, -steps:], expected.sequences[:, -steps:])
    for name in ("logits", "scores"):
        assert_close([step[rows] for step in actual[name]], list(expected[name]))


def compiled(backend="inductor", mode=None, fullgraph=True):
    """Options that make `generate` compile its steps, on any device."""
    config = transformers.CompileConfig(fullgraph=fullgraph, backend=backend, mode=mode)
    config._compile_all_devices = True
    torch.compiler.reset()
    return {"cache_implementation": "static", "compile_config": config}


def continued(batch, sequences, more=()):
    """The batch of the next turn, whose prompt is `sequences` and then `more`."""
    ids = torch.cat([sequences, sequences.new_tensor([more] * len(sequences))], dim=1)
    added = ids.shape[1] - batch["input_ids"].shape[1]
    longer = {
        name: torch.nn.functional.pad(x, (0, added), value=name == "attention_mask")
        for name, x in per_token(batch).items()
    }
    return batch | longer | {"input_ids": ids}


def per_token(batch):
    names = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
    return {name: x for name, x in batch.items() if name in (*names, "moe_mm_token_type_ids")}

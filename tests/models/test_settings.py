"""Presets and `configure`."""

import json

import pytest

import tvai_mca
from tests.support.models import NAME
from tvai_mca.benchmarks.tiny_models import make_config, make_model
from tvai_mca.hf.config import settings_of
from tvai_mca.method.presets import Size, changed
from tvai_mca.method.settings import parse_layers

# As the first release writes it. Every later one must read it.
FORMAT_1 = {
    "format": 1,
    "alpha": 0.5,
    "beta": 0.25,
    "gamma": 1.2,
    "text_layers": [0, 1],
    "image_layers": [2],
    "positions": "concentric",
    "instruction_start": 3,
    "backend": "torch",
}


@pytest.mark.parametrize(
    ("family", "text", "strengths", "text_layers", "image_layers"),
    [
        ("llava", {"num_hidden_layers": 32}, (0.93, 0.5, 1.1), (5, 21), (10, 31)),
        (
            "llava",
            {"num_hidden_layers": 32, "model_type": "qwen2"},
            (0.2, 0.2, 1.1),
            (5, 21),
            (10, 31),
        ),
        ("idefics3", {"num_hidden_layers": 30}, (0.2, 0.2, 1.1), (5, 20), (9, 29)),
    ],
)
def test_preset_follows_the_model(family, text, strengths, text_layers, image_layers):
    settings = settings_of(make_config(family, **text))
    assert (settings.alpha, settings.beta, settings.gamma) == strengths
    assert settings.text_layers == tuple(range(*text_layers))
    assert settings.image_layers == tuple(range(*image_layers))
    assert settings.positions == "raster"


def test_configure_changes_only_what_is_named():
    model = make_model("llava", NAME)
    tvai_mca.configure(model, beta=0.1, instruction_start=4, positions="manhattan")
    settings = tvai_mca.configure(model, gamma=1)
    assert (settings.alpha, settings.beta, settings.gamma) == (0.93, 0.1, 1)
    settings = tvai_mca.configure(model, preset="shikra/captions", beta=0.3, instruction_start=None)
    assert (settings.alpha, settings.beta, settings.gamma) == (0.8, 0.3, 1.2)
    assert (settings.positions, settings.instruction_start) == ("manhattan", None)


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("tai", (0.93, 0, 1, "plain", 10, 30)),
        ("vai", (0, 0.5, 1, "plain", 10, 30)),
        ("pai", (0, 0.2, 1.1, "no_image", 2, 31)),
        ("vcd", (0, 0, 2, "noisy_image", 10, 30)),
    ],
)
def test_the_baselines(preset, expected):
    own = changed(tvai_mca.Settings(against="no_image"), Size(32, 32), preset)
    layers = own.image_layers[0], own.image_layers[-1]
    assert (own.alpha, own.beta, own.gamma, own.against, *layers) == expected
    assert own.to_json().get("against") == (None if own.against == "plain" else own.against)


@pytest.mark.parametrize(
    "change",
    [
        {"alpha": float("nan")},
        {"beta": "0.5"},
        {"gamma": None},
        {"text_layers": 5},
        {"image_layers": [-1]},
        {"positions": "spiral"},
        {"instruction_start": 1.5},
        {"backend": "cuda"},
        {"preset": "llava-9"},
        {"gamma": 1e39},
        {"beta": -(10**400)},
        {"cutoff": -0.1},
        {"cutoff": 1.5},
        {"against": "image"},
    ],
    ids=lambda change: str(change)[:30],
)
def test_bad_setting_is_named_and_changes_nothing(change):
    model = make_model("llava", NAME)
    with pytest.raises(ValueError, match=next(iter(change))):
        tvai_mca.configure(model, **{"alpha": 0.1} | change)
    assert tvai_mca.configure(model).alpha == 0.93


@pytest.mark.parametrize(
    ("text", "layers"),
    [("5:8", (5, 6, 7)), ("9, 5,7", (5, 7, 9)), ("7", (7,)), ("0:3,7", (0, 1, 2, 7)), ("0:0", ())],
)
def test_layers_as_they_are_typed(text, layers):
    assert parse_layers(text) == layers


@pytest.mark.parametrize("text", ["2:1", "0,4:3", "", "5,", ":3", "1:2:3", "-1", "1.5", "a"])
def test_bad_layers_are_refused(text):
    with pytest.raises(ValueError, match=r"runs backwards|like 5:21"):
        parse_layers(text)


def test_layers_past_the_model_are_pointed_out():
    with pytest.warns(UserWarning, match="none of this model's 3 layers"):
        tvai_mca.configure(make_model("llava", NAME), text_layers=range(5, 21))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_file_loads_whole(tmp_path, encoding):
    path = tmp_path / "settings.json"
    path.write_text(json.dumps(FORMAT_1, indent=1), encoding=encoding, newline="\r\n")
    model = make_model("llava", NAME)
    tvai_mca.configure(model, preset="vcd")
    settings = tvai_mca.configure(model, preset=path)
    assert settings.to_json() == FORMAT_1 | {"cutoff": 0.1}


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 2}', "format 2"), ('{"alfa": 1}', "alfa"), ("[]", "object"), ("{", "not JSON")],
)
def test_bad_settings_file_is_explained(tmp_path, text, message):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        tvai_mca.configure(make_model("llava", NAME), preset=tmp_path / "s.json")


@pytest.mark.parametrize(("name", "size"), [("smolvlm-256m", (30, 9)), ("smolvlm-500m", (32, 15))])
def test_a_learned_preset_fits_its_own_model_alone(name, size):
    settings = changed(tvai_mca.Settings(gamma=2), Size(*size), name)
    assert (settings.alpha, settings.beta, settings.gamma) == (0, 0, 1)
    assert settings.gains.any()
    with pytest.raises(ValueError, match=f"a table for {size[0]} layers of {size[1]} heads"):
        tvai_mca.configure(make_model("llava", NAME), preset=name)

"""`tvai-mca lens`: which words get a map, where a map lies, and the numbers that are saved."""

import json
import types

import pytest
import torch
import transformers
from PIL import Image

from tests.support.models import ours
from tvai_mca.benchmarks.tiny_models import IMAGE, make_batch
from tvai_mca.cli import lens as command
from tvai_mca.eval import objects
from tvai_mca.lens.caption import Caption
from tvai_mca.lens.grid import cover_of

pytestmark = pytest.mark.xdist_group("commands")


def by_letter(text, var=None):
    """A caption with a token for each letter."""
    tar = torch.ones(len(text), 1)
    return Caption(text, list(range(1, len(text) + 1)), tar, tar if var is None else var, tar)


def picked(caption, **options):
    options = types.SimpleNamespace(**{"words": None, "synonyms": None} | options)
    return [caption.text[slice(*span)] for span in command._picker(options)("stock", caption)]


def test_it_draws_and_saves_maps_that_add_up_to_the_ratios(cli, model, coco, synonyms, tmp_path):
    how = *model, "--beta", 2, "--synonyms", synonyms, "--output", tmp_path / "new/l"
    out = cli("lens", coco / "val/11.jpg", *how)
    assert out == f"wrote {tmp_path / 'new/l.png'}\nwrote {tmp_path / 'new/l.png.json'}\n"
    with Image.open(tmp_path / "new/l.png") as figure:
        assert len(figure.getcolors(2**24)) > 1000
    saved = json.loads((tmp_path / "new/l.png.json").read_bytes())
    assert saved["box"] == [0, 0, 112, 75]
    for own in (saved["stock"], saved["tvai"]):
        assert own["maps"]
        for word, tokens, weights in (look.values() for look in own["maps"]):
            assert word in "".join(own["tokens"][n] for n in tokens)
            weights, var = torch.tensor(weights), torch.tensor(own["var"])
            assert weights.shape == (3, 3)
            assert float(weights.sum() / var[tokens].mean()) == pytest.approx(1, rel=1e-3)


def test_a_words_value_is_the_mean_over_its_tokens():
    tar, var = torch.tensor([[0.3], [0.1], [0.5]]), torch.tensor([[0.1], [0.1], [0.1]])
    words = Caption("A $dog$", [1, 4, 7], tar, var, tar).words()
    assert words == [("A", pytest.approx(0.25)), ("$dog$", pytest.approx(0.25))]


def test_the_words_that_get_a_map(synonyms, capsys):
    caption = by_letter("İ: two Men eat hot  dogs by a woman's puppy, in a category.")
    assert picked(caption, synonyms=synonyms) == ["Men", "hot  dogs", "puppy"]
    assert picked(caption, words=["hot dog", "men", "cat"]) == ["hot  dogs", "Men"]
    assert "does not have the word 'cat'" in capsys.readouterr().err


def test_without_the_synonym_list_it_says_so_and_takes_the_most_visual_words(monkeypatch, capsys):
    def offline():
        raise OSError("could not fetch")

    monkeypatch.setattr(objects, "_fetch", offline)
    text = "one two six ten red"
    caption = by_letter(text, torch.arange(len(text))[:, None].float())
    assert picked(caption) == ["two", "six", "ten", "red"]
    assert "could not fetch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "processor", "options", "box"),
    [
        ("llava", "CLIPImageProcessor", {}, (10, 0, 30, 20)),
        ("llava", "LlavaImageProcessor", {"do_pad": True}, (0, -10, 40, 30)),
        ("llava", "SiglipImageProcessor", {}, (0, 0, 40, 20)),
        ("llava_next", "LlavaNextImageProcessor", {}, (0, 0, 40, 20)),
        ("qwen3_vl", "Qwen2VLImageProcessor", {}, (0, 0, 40, 20)),
    ],
)
def test_a_map_lies_over_what_the_model_saw(family, processor, options, box):
    own = types.SimpleNamespace(image_processor=getattr(transformers, processor)(**options))
    batch = make_batch(family, "3I4")
    cover, count = cover_of(ours(family), own, batch, (40, 20)), (batch["input_ids"] == IMAGE).sum()
    assert (cover.start, cover.box) == (0, box)
    assert (cover.grid.size == count) == (family != "llava_next")
    assert cover.lay_out(torch.arange(count))[1, 0] == cover.grid.width

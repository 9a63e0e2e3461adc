"""A tiny model with a real processor, and a tiny COCO-format folder."""

import functools
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import transformers
from PIL import Image

from tests.support import smolvlm
from tests.support.devices import DEVICE
from tvai_mca.cli import main
from tvai_mca.eval.scene import Scene

SYNONYMS = """person, man, woman, baby, adult, passenger
dog, puppy
hot dog
elephant
toilet
chair, seat
train
airplane, jet
bus
knife
skis, ski
wine glass
tie
"""
CLASSES = [line.split(",")[0] for line in SYNONYMS.splitlines()]
# Each image's classes.
SCENES = {
    11: ["person", "dog", "bus"],
    12: ["person", "chair", "knife", "tie"],
    13: ["person", "dog", "train"],
    14: ["elephant"],
    1290: [],
}


@pytest.fixture(scope="session")
def synonyms(tmp_path_factory):
    pytest.importorskip("inflect")
    path = tmp_path_factory.mktemp("words") / "synonyms.txt"
    path.write_text(SYNONYMS)
    return path


@pytest.fixture
def coco(tmp_path):
    folder = tmp_path / "coco"
    (folder / "annotations").mkdir(parents=True)
    (folder / "val").mkdir()
    for image in SCENES:
        blocks = np.random.default_rng(image).integers(256, size=(3, 4, 3), dtype=np.uint8)
        Image.fromarray(blocks).resize((112, 75)).save(folder / f"val/{image}.jpg")
    instances = {
        "images": [{"id": image, "file_name": f"{image}.jpg"} for image in SCENES],
        "categories": [{"id": n, "name": name} for n, name in enumerate(CLASSES)],
        "annotations": [
            {"image_id": image, "category_id": CLASSES.index(name)}
            for image, names in SCENES.items()
            for name in names
        ],
    }
    captions = {"annotations": [{"image_id": 1290, "caption": "Two puppies."}]}
    (folder / "annotations/instances_val.json").write_text(json.dumps(instances))
    (folder / "annotations/captions_val.json").write_text(json.dumps(captions))
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return smolvlm.save_tiny(tmp_path_factory.mktemp("model"))


_processor = functools.cache(transformers.AutoProcessor.from_pretrained)


@pytest.fixture
def model(tiny_model, monkeypatch):
    """Loading its tokenizer would take a third of each command's time, so that is done once."""
    load = transformers.AutoProcessor.from_pretrained
    monkeypatch.setattr(
        transformers.AutoProcessor,
        "from_pretrained",
        lambda name, **how: (load if how or name != str(tiny_model) else _processor)(name, **how),
    )
    return "--model", tiny_model, "--dtype", "float32", "--max-new-tokens", 5


@pytest.fixture
def chair(model, coco, synonyms):
    return "eval", "chair", *model, "--coco", coco, "--synonyms", synonyms, "--batch-size", 2


@pytest.fixture
def asked(monkeypatch):
    """The prompts that reach the model."""
    answers, prompts = Scene.answers, []

    def noted(self, asks, *args):
        prompts.extend(ask.prompt for ask in asks)
        return answers(self, asks, *args)

    monkeypatch.setattr(Scene, "answers", noted)
    return prompts


def scores_in(out):
    """The printed lines of scores, without the speed, which differs from run to run."""
    lines = re.findall(r"^.+ \((?:%|words)\).+", out, re.MULTILINE)
    assert lines, out
    return [line.split() for line in lines]


def in_two_processes(*arguments, fails=False):
    """Run a command as `accelerate launch` would. Returns what it printed."""
    if DEVICE != "cpu":
        pytest.skip("runs gloo on the CPU")
    launch = "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"
    words = sys.executable, "-m", *launch, "-m", "tvai_mca.cli", *arguments
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=300)
    assert bool(done.returncode) == fails, done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def cli(capsys):
    """Run a command. Returns what it printed, or with `fails` its one line of error."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as refusal:  # from the parser
            status = refusal.code
        out, error = capsys.readouterr()
        assert bool(status) == fails, error
        assert not fails or error.count("\n") == 1
        return error if fails else out

    return run

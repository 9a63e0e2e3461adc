"""A tiny model with a real processor, and a tiny COCO-format folder."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.support import smolvlm
from tvai_mca.cli import main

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


@pytest.fixture
def model(tiny_model):
    return "--model", tiny_model, "--dtype", "float32", "--max-new-tokens", 5


@pytest.fixture
def chair(model, coco, synonyms):
    return "eval", "chair", *model, "--coco", coco, "--synonyms", synonyms, "--batch-size", 2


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

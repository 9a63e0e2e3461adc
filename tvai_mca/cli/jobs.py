"""What `eval` and `tune` share: the model across processes, and captioning a set of images."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accelerate import PartialState

from tvai_mca.cli.model import load
from tvai_mca.eval import captions
from tvai_mca.eval.assistant import Assistant, default_device
from tvai_mca.eval.coco import Coco
from tvai_mca.eval.objects import load_vocabulary
from tvai_mca.eval.records import Id
from tvai_mca.eval.results import Results, stored_run
from tvai_mca.eval.runner import Item, Job
from tvai_mca.eval.tally import Tally
from tvai_mca.method.settings import Settings


def load_for(options: Namespace, folder: Path) -> tuple[Assistant, Settings]:
    """Load the model on this process's device. A resumed run keeps the dtype that it began with."""
    if (began := stored_run(folder)) and options.dtype == "auto":
        options.dtype = began.text("dtype")
    state = PartialState(cpu=default_device().type == "cpu")
    if options.dtype == "auto" and state.num_processes > 1 and state.device.type == "cpu":
        options.dtype = "float32"  # each process would time its own choice
    return load(options, state.device)


def make_job(
    options: Namespace, assistant: Assistant, results: Results, field: str, **run: Any
) -> Job:
    dtype = str(assistant.dtype).removeprefix("torch.")
    run |= {"model": options.model, "dtype": dtype, "tiles": options.tiles}
    run["weights"] = assistant.fingerprint()
    return Job(assistant, results, field, run, options.max_new_tokens, options.batch_size)


class Captioning:
    """A set of images. Making one finds every file and all the truth, before any model loads."""

    def __init__(self, options: Namespace, coco: Coco, images: Sequence[Id]) -> None:
        self.options, self.images = options, images
        self.vocabulary = load_vocabulary(options.synonyms)
        self.truth = [coco.truth(image, self.vocabulary) for image in images]
        self.items = [
            Item({"image_id": image}, coco.path(coco.files[image]), options.prompt)
            for image in images
        ]
        self._score([""] * len(images))

    def tallies(
        self, assistant: Assistant, arms: Mapping[str, Settings], folder: Path
    ) -> dict[str, Tally]:
        run = {"task": "chair", "prompt": self.options.prompt, "images": self.images}
        job = make_job(self.options, assistant, Results(folder, "image_id"), "caption", **run)
        return {arm: self._score(texts) for arm, texts in job.answers(self.items, arms).items()}

    def _score(self, texts: Sequence[str]) -> Tally:
        return captions.tally(texts, self.truth, self.vocabulary, self.options.drop_repeats)

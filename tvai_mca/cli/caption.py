"""`tvai-mca caption`: a caption for each picture in some folders."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from PIL.Image import Image

from tvai_mca.cli.jobs import given_sampling, open_engine, open_vllm
from tvai_mca.cli.model import given_settings, resolve
from tvai_mca.cli.notes import say
from tvai_mca.eval.caption_formats import is_unicode
from tvai_mca.eval.caption_output import CaptionOutput, Stamp
from tvai_mca.eval.engine import Answer, BadPictureError
from tvai_mca.eval.picture_folders import find_pictures
from tvai_mca.eval.pictures import load_picture
from tvai_mca.eval.runner import Runner, Task, lock

_ARM = "captions"


def run(options: Namespace) -> int:
    sampling, changes = given_sampling(options), given_settings(options)
    output = CaptionOutput(options.output)
    found = find_pictures(options.paths, ignored={output.path, output.folder})
    if not found.pictures:
        places = ", ".join(map(str, options.paths))
        raise found.errors[0] if found.errors else ValueError(f"there is no picture in {places}")
    served = options.engine == "vllm"
    if options.engine_options is not None and not served:
        raise ValueError("--engine-options is for --engine vllm")
    engine = (open_vllm if served else open_engine)(options, output.began())
    arms = {_ARM: resolve(engine.settings, options.preset, changes)}
    runner = Runner(engine, sampling, options.seed, options.batch_size or (256 if served else 16))
    clerk, main = _Clerk(output, sampling.max_new_tokens), PartialState().is_main_process
    missing: list[Path] = []
    with lock(output.folder):
        if main:
            about = {"task": "caption", "prompt": options.prompt} | runner.identity(arms)
            missing, changed, torn = output.claim(about, found.pictures)
            for path in changed:
                say(f"{path} has changed, so its old row is now in {output.removed}")
            if torn:
                say(f"the last row of {output.path} was cut short, and is now in {output.removed}")
            for error in found.errors:
                say(error)
        (missing,) = broadcast_object_list([missing])
        runner.run([Task(None, _ARM, path, options.prompt) for path in missing], arms, clerk)
        counts = gather_object([(clerk.written, clerk.long, clerk.failed)])
    written, long, failed = map(sum, zip(*counts, strict=True))
    if not main:
        return 0  # a launcher would end the main process before it has reported
    totals = {
        "captioned": written,
        "of them as long as --max-new-tokens allows": long,
        "done before": len(found.pictures) - len(missing),
        "unreadable": failed + len(found.errors),
        "passed over as no picture": found.others,
    }
    said = (f"{count} {what}" for what, count in totals.items() if count or what == "captioned")
    print(f"{options.output}: {', '.join(said)}")
    return 1 if totals["unreadable"] else 0


class _Clerk:
    """The runner's client. It stamps a picture before reading it, so that no change is missed."""

    def __init__(self, output: CaptionOutput, limit: int) -> None:
        self._output, self._limit, self._stamps = output, limit, dict[Path, Stamp]()
        self.written = self.long = self.failed = 0

    def load(self, path: Path) -> Image:
        if not is_unicode(self._output.name_of(path)):
            raise BadPictureError(path, "its name is not UTF-8; rename it")
        try:
            if path.exists() and not path.is_file():  # reading a pipe would wait for ever
                raise OSError("it is not a regular file")
            self._stamps[path] = Stamp.of(path)
        except OSError as error:
            raise BadPictureError(path, error.strerror or error) from None
        return load_picture(path)

    def save(self, answers: Sequence[tuple[Task, Answer]]) -> None:
        self._output.append(
            [(task.picture, self._stamps.pop(task.picture), own.text) for task, own in answers]
        )
        self.written += len(answers)
        self.long += sum(len(own.tokens) == self._limit for _, own in answers)

    def fail(self, error: BadPictureError) -> None:
        self._stamps.pop(error.path, None)
        self.failed += 1
        say(error)

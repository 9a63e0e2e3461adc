"""The commands' options. Each command's code is in the module that it names."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tvai_mca import __version__
from tvai_mca.cli.arms import parse_arm
from tvai_mca.cli.shapes import bench_options, check_options, positive
from tvai_mca.eval.captions import PROMPT
from tvai_mca.eval.question_files import NEGATIVES
from tvai_mca.eval.questions import RULES
from tvai_mca.method.presets import PRESETS
from tvai_mca.method.settings import FIELDS


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, without the usage that would bury it."""
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser()
    options, unknown = parser.parse_known_args(arguments)
    if unknown and options.module != "serve":
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.passed_on = unknown
    return options


def make_parser() -> Parser:
    parser = Parser(prog="tvai-mca", description="Try and measure TVAI and MCA on a model.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(group: argparse._SubParsersAction, name: str, module: str, about: str) -> Parser:
        command = group.add_parser(name, help=about, description=about)
        command.set_defaults(module=module, task=name)
        return command

    check_options(
        add(commands, "check", "check", "compare with the eager reference on this device")
    )
    bench_options(add(commands, "bench", "bench", "time the kernels beside their peers"))

    describe = add(commands, "describe", "describe", "caption a picture with and without TVAI")
    _one_picture(describe)
    lens = add(commands, "lens", "lens", "draw where the attention goes")
    _one_picture(lens)
    lens.add_argument("--output", type=Path, default=Path("lens.png"), help="default: %(default)s")
    about = "the words or phrases that get a heat map; default: the objects that a caption names"
    lens.add_argument("--words", nargs="+", action="extend", help=about)
    _synonyms(lens)

    _caption(add(commands, "caption", "caption", "caption every picture in some folders"))
    serve = add(commands, "serve", "serve", "start vLLM's server; it gets every other option")
    serve.allow_abbrev = False
    serve.add_argument("model")
    _settings(serve)

    evaluate = add(commands, "eval", "evaluate", "measure methods beside the stock model")
    tasks = evaluate.add_subparsers(required=True, metavar="TASK")
    chair = add(tasks, "chair", "evaluate", "objects that captions make up")
    _many_pictures(chair, images=500, new_tokens=512)
    _arms(chair)
    _chair(chair, prompt=True)
    pope = add(tasks, "pope", "evaluate", "yes-or-no questions about objects")
    _many_pictures(pope, images=500, new_tokens=16)
    _arms(pope)
    _pope(pope)
    source = pope.add_mutually_exclusive_group()
    source.add_argument("--questions", type=Path, help="a published question file")
    source.add_argument("--negatives", choices=NEGATIVES, default="adversarial", help="build them")

    score = add(commands, "score", "score", "score captions or answers that you already have")
    tasks = score.add_subparsers(required=True, metavar="TASK")
    chair = add(tasks, "chair", "score", "score files of image_id and caption")
    about = "files or result folders; each file and each arm gets a column"
    chair.add_argument("files", type=Path, nargs="+", help=about)
    _coco(chair, required=False)
    _chair(chair, prompt=False)
    pope = add(tasks, "pope", "score", "score files of answers")
    pope.add_argument("files", type=Path, nargs="+", help=about)
    pope.add_argument("--questions", type=Path, help="default: those of the result folder")
    _pope(pope)

    tune = add(commands, "tune", "tune", "learn a gain and a bias for every head")
    tune.add_argument("--labels", type=Path, help="in place of --coco: a file of image and objects")
    _many_pictures(tune, images=600, new_tokens=128, needs_coco=False)
    _chair(tune, prompt=True)
    about = "the share of stock's recall to keep; less buys precision (default: %(default)s)"
    tune.add_argument("--recall", type=_between(0, 2), default=1.0, help=about)
    about = "mixes of the first and the last learned table to try (default: %(default)s)"
    tune.add_argument("--candidates", type=positive, default=3, help=about)
    return parser


def _caption(parser: Parser) -> None:
    parser.add_argument("paths", type=Path, nargs="+", help="pictures, or folders to search")
    about = "a .jsonl or .csv file; run again to add what it lacks"
    parser.add_argument("--output", type=Path, required=True, help=about)
    parser.add_argument("--prompt", default=PROMPT, help="default: %(default)s")
    parser.add_argument("--batch-size", type=positive, help="default: 16, or 256 on vLLM")
    parser.add_argument("--engine", choices=("transformers", "vllm"), default="transformers")
    about = "keywords of vllm.LLM, as a JSON object"
    parser.add_argument("--engine-options", type=_explaining(_json_object), help=about)
    parser.add_argument("--seed", type=int, default=0, help="seeds sampling")
    _model(parser, new_tokens=512)
    _sampling(parser)


def _arms(parser: Parser) -> None:
    parser.add_argument(
        "--arm",
        dest="arms",
        type=_explaining(parse_arm),
        nargs="+",
        action="extend",
        metavar="[NAME=]PRESET[,SETTING=VALUE...]",
        help="methods to compare with stock; default: one named tvai, with the settings below",
    )
    _sampling(parser)


def _sampling(parser: Parser) -> None:
    add = parser.add_argument_group("sampling (default: greedy)").add_argument
    add("--temperature", type=_between(0, 100), help="above 0, tokens are sampled")
    add("--top-k", type=positive, help="sample among this many of the likeliest tokens")
    add("--top-p", type=_between(0, 1), help="or among those that add up to this probability")
    add("--min-p", type=_between(0, 1), help="or among those with this share of the best one's")
    add("--repetition-penalty", type=_between(0.01, 100), help="default: the checkpoint's")
    add("--num-beams", type=positive, help="above 1, search with this many beams")


def _one_picture(parser: Parser) -> None:
    parser.add_argument("image", type=Path, nargs="?", help="default: a sample photo")
    parser.add_argument("--prompt", default=PROMPT)
    _model(parser, new_tokens=96)


def _many_pictures(parser: Parser, images: int, new_tokens: int, needs_coco: bool = True) -> None:
    _coco(parser, required=needs_coco)
    parser.add_argument("--output", type=Path, required=True, help="a folder; run again to resume")
    parser.add_argument("--images", type=positive, default=images, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="picks the images, and seeds sampling")
    parser.add_argument("--batch-size", type=positive, default=8, help="default: %(default)s")
    _model(parser, new_tokens)


def _coco(parser: Parser, required: bool) -> None:
    parser.add_argument("--coco", type=Path, required=required, help="a COCO-format folder")
    parser.add_argument("--split", help="such as val2014, if the folder has several")


def _chair(parser: Parser, prompt: bool) -> None:
    if prompt:
        parser.add_argument("--prompt", default=PROMPT)
    _synonyms(parser)
    parser.add_argument(
        "--drop-repeats",
        action="store_true",
        help="skip sentences that repeat, as TVAI's paper does",
    )


def _synonyms(parser: Parser) -> None:
    parser.add_argument("--synonyms", type=Path, help="default: fetched from CHAIR's repository")


def _pope(parser: Parser) -> None:
    parser.add_argument("--rule", choices=RULES, default="official", help="how answers are read")


def _model(parser: Parser, new_tokens: int) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="default: %(default)s"
    )
    group.add_argument(
        "--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto"
    )
    group.add_argument("--device", help="such as cpu or cuda:1; default: a GPU if there is one")
    group.add_argument(
        "--tiles", action="store_true", help="let Idefics3 and SmolVLM tile pictures"
    )
    group.add_argument(
        "--max-new-tokens", type=positive, default=new_tokens, help="default: %(default)s"
    )
    _settings(parser)


def _settings(parser: Parser) -> None:
    group = parser.add_argument_group("settings (default: the model's own)")
    about = f"a settings file, or one of {', '.join(PRESETS)}"
    group.add_argument("--preset", help=about)
    for name, field in FIELDS.items():
        if (parse := field.metadata["parse"]) is not None:
            flag = f"--{name.replace('_', '-')}"
            group.add_argument(flag, type=_explaining(parse), help=field.metadata["about"])


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(fields := json.loads(text), dict):
        raise ValueError(f"must be a JSON object, not {text!r}")
    return fields


def _between(low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not low <= float(text) <= high:
            raise ValueError(f"must be between {low} and {high}, not {text!r}")
        return float(text)

    return _explaining(parse)


def _explaining(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse would drop the reason that a ValueError gives."""

    def parsed(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parsed

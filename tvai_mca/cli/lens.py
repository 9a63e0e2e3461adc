"""`tvai-mca lens`: record one picture's attention with and without TVAI, and draw it."""

import dataclasses
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from matplotlib.backend_bases import FigureCanvasBase

from tvai_mca import lens
from tvai_mca.cli.model import load, picture, summary
from tvai_mca.cli.notes import say
from tvai_mca.eval.assistant import Assistant
from tvai_mca.eval.objects import load_vocabulary
from tvai_mca.eval.scene import extended
from tvai_mca.eval.tower import remembering
from tvai_mca.files import write_object
from tvai_mca.hf.models.families import family_of
from tvai_mca.lens.caption import Caption, Look, Span, rounded
from tvai_mca.lens.figure import Photo, draw
from tvai_mca.lens.grid import Cover, cover_of
from tvai_mca.method.settings import Settings

_MOST_OBJECTS, _VISUAL_WORDS = 8, 4

Picker = Callable[[str, Caption], list[Span]]


def run(options: Namespace) -> None:
    image, output = picture(options.image), _figure_path(options.output, options.image)
    pick = _picker(options)
    assistant, settings = load(options)
    inputs, captions = assistant.encode([image], [options.prompt]), {}
    cover = cover_of(assistant.model, assistant.processor, inputs, image.size)
    if cover is None:
        say(f"no maps are drawn, as the grid of {assistant.model.config.model_type} is not known")
    with remembering(assistant.model):
        for name, own in (("stock", assistant.stock(settings)), ("TVAI", settings)):
            caption, tokens = _caption(assistant, inputs, own, options.max_new_tokens)
            if cover is not None and (spans := pick(name, caption)):
                scored = extended(inputs, [tokens[:-1]], padding=0) | {"tvai": vars(own)}
                usual, *maps = cover.lay_out(_gaze(assistant, scored, caption, spans))
                caption = caption._replace(looks=tuple(map(Look, spans, maps)), usual=usual)
            captions[name] = caption
        flows = _flows(assistant, inputs, assistant.stock(settings), cover)

    box, title = cover and cover.box, f"{options.model}: {summary(settings)}"
    output.parent.mkdir(parents=True, exist_ok=True)
    draw(title, captions, Photo(image, box), flows).savefig(output, dpi=110)
    numbers = output.with_name(f"{output.name}.json")
    about = {"format": 1, "model": options.model, "settings": summary(settings), "box": box}
    about |= {"prompt": options.prompt, "flow": {name: rounded(x) for name, x in flows.items()}}
    write_object(numbers, about | {name.lower(): own.to_json() for name, own in captions.items()})
    print(f"wrote {output}\nwrote {numbers}")


def _figure_path(output: Path, image: Path | None) -> Path:
    """The file to write: a PNG, unless the name gives another type."""
    if output.is_dir():
        output /= "lens.png"
    elif not output.suffix:
        output = output.with_name(f"{output.name.rstrip('.')}.png")
    if output.suffix[1:].lower() not in (types := FigureCanvasBase.get_supported_filetypes()):
        raise ValueError(f"--output {output} must end in one of {', '.join(types)}")
    if image is not None and output.exists() and output.samefile(image):
        raise ValueError(f"--output {output} is the picture itself; name another file")
    return output


def _picker(options: Namespace) -> Picker:
    """From an arm's name and its caption to the words that get a map."""
    instead = "so the maps are for the words that draw most on the image"

    def given(name: str, caption: Caption) -> list[Span]:
        found = {word: caption.find(word) for word in options.words}
        for word in (word for word, span in found.items() if span is None):
            say(f"the {name} caption does not have the word {word!r}")
        return list(filter(None, found.values()))

    def objects(name: str, caption: Caption) -> list[Span]:
        first: dict[str, Span] = {}
        for kind, span in vocabulary.spans(caption.text):
            first.setdefault(kind, span)
        if not first:
            say(f"the {name} caption names no object of the synonym list, {instead}")
        return list(first.values())[:_MOST_OBJECTS] or caption.most_visual(_VISUAL_WORDS)

    if options.words:
        return given
    try:
        vocabulary = load_vocabulary(options.synonyms)
    except OSError as error:
        if options.synonyms is not None:
            raise
        say(f"{error}. No object is known, {instead}")
        return lambda name, caption: caption.most_visual(_VISUAL_WORDS)
    return objects


def _caption(
    assistant: Assistant, inputs: dict[str, Any], settings: Settings, new_tokens: int
) -> tuple[Caption, list[int]]:
    with lens.record(assistant.model) as ratios:
        tokens = assistant.generate(inputs, new_tokens, tvai=vars(settings)).sequences[0].tolist()
    # Decoding each prefix, not each token, keeps spaces and many-token characters whole.
    prefixes = assistant.decode([tokens[:n] for n in range(1, len(tokens) + 1)])
    tar, var, sink = (x[0].mean(dim=2) for x in (ratios.tar, ratios.var, ratios.sink))
    return Caption(prefixes[-1], [len(prefix) for prefix in prefixes], tar, var, sink), tokens


def _gaze(
    assistant: Assistant, scored: dict[str, Any], caption: Caption, spans: list[Span]
) -> torch.Tensor:
    """(1 + spans, image tokens): the whole caption's weights, and then each span's."""
    count = len(caption.ends)
    ranges, last = [range(count), *map(caption.tokens, spans)], scored["input_ids"].shape[1] - count
    return lens.gaze(assistant.model, ranges, boost_from=last, **scored)[0].mean(dim=1)


def _flows(
    assistant: Assistant, inputs: dict[str, Any], plain: Settings, cover: Cover | None
) -> dict[str, torch.Tensor]:
    """The flow onto the grid, and under MCA too if the model takes that."""
    if cover is None:
        return {}
    takes_mca, flows = not isinstance(family_of(assistant.model.config).grids, str), {}
    for scheme in ("raster", "manhattan") if takes_mca else ("raster",):
        settings = dataclasses.replace(plain, positions=scheme)
        (flow,) = lens.flow(assistant.model, **inputs, tvai=vars(settings))
        flows[scheme] = cover.lay_out(flow.mean(dim=0))
    return flows

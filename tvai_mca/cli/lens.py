"""`tvai-mca lens`: record one picture's attention with and without TVAI, and draw it."""

import dataclasses
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from matplotlib.backend_bases import FigureCanvasBase

from tvai_mca import lens
from tvai_mca.cli.model import load, picture, summary
from tvai_mca.eval.assistant import Assistant, default_device
from tvai_mca.hf.config import configure
from tvai_mca.hf.models.families import family_of
from tvai_mca.lens.figure import Caption, draw
from tvai_mca.method.grids import Run
from tvai_mca.method.settings import Settings


def run(options: Namespace) -> None:
    image, output = picture(options.image), _figure_path(options.output, options.image)
    assistant, settings = load(options, default_device())
    inputs = assistant.encode([image], [options.prompt])
    without, with_tvai = [
        _caption(assistant, inputs, own, options.max_new_tokens)
        for own in (assistant.stock(settings), settings)
    ]
    title = f"{options.model}: {summary(settings)}"
    figure = draw(
        title, without, with_tvai, image, _flows(assistant, inputs, assistant.stock(settings))
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=110)
    print(f"wrote {output}")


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


def _caption(
    assistant: Assistant, inputs: dict[str, Any], settings: Settings, new_tokens: int
) -> Caption:
    configure(assistant.model, **vars(settings))
    with lens.record(assistant.model) as ratios:
        tokens = assistant.generate(inputs, new_tokens).sequences[0]
    # Decoding each prefix, not each token, keeps spaces and many-token characters whole.
    prefixes = [assistant.decode(tokens[None, :n])[0] for n in range(1, len(tokens) + 1)]
    by_layer = (x[0].mean(dim=2) for x in (ratios.tar, ratios.var, ratios.sink))
    return Caption(prefixes[-1], [len(prefix) for prefix in prefixes], *by_layer)


def _flows(
    assistant: Assistant, inputs: dict[str, Any], plain: Settings
) -> dict[str, torch.Tensor]:
    """The flow onto the grid that covers the whole picture, if the model has such grids."""
    model = assistant.model
    find_grids, flows = family_of(model.config).grids, {}
    if isinstance(find_grids, str):
        return {}
    for scheme in ("raster", "manhattan"):
        configure(model, **vars(dataclasses.replace(plain, positions=scheme)))
        flow = lens.flow(model, **inputs)[0].mean(dim=0)
        grids = find_grids(model.base_model, [Run(len(flow), video=False)], inputs)
        # The whole picture comes first beside a tiled grid with newlines, and last after tiles.
        first = any(grid.newline for grid in grids)
        grid = grids[0 if first else -1]
        flows[scheme] = (flow[: grid.size] if first else flow[-grid.size :]).view(grid.height, -1)
    return flows

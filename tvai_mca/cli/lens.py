"""`tvai-mca lens`: record one picture's attention with and without TVAI, and draw it."""

import dataclasses
from argparse import Namespace
from typing import Any

import torch

from tvai_mca import lens
from tvai_mca.cli.model import load, picture, summary
from tvai_mca.eval.assistant import Assistant, default_device
from tvai_mca.hf.families import family_of
from tvai_mca.hf.grids import Run
from tvai_mca.hf.settings import Settings, configure
from tvai_mca.lens.figure import Caption, draw


def run(options: Namespace) -> None:
    image = picture(options.image)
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
    figure.savefig(options.output, dpi=110)
    print(f"wrote {options.output}")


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

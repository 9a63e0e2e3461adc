"""`tvai-mca tune`: search on half of the images, and report on the other half."""

from argparse import Namespace

from accelerate import PartialState

from tvai_mca.cli.jobs import Captioning, load_for
from tvai_mca.cli.model import summary
from tvai_mca.cli.tables import print_scores
from tvai_mca.eval import search
from tvai_mca.eval.coco import Coco
from tvai_mca.eval.results import stored_run
from tvai_mca.eval.resuming import arms_of
from tvai_mca.files import write_json


def run(options: Namespace) -> None:
    coco, folder = Coco(options.coco, options.split), options.output
    images = coco.sample(options.images, options.seed)
    if len(images) < 2:
        raise ValueError("tune needs at least two images: one to search on, and one to report on")
    preset = folder / "settings.json"
    if preset.exists() and stored_run(folder / "held-out") is None:
        raise ValueError(f"{preset} is not from this run; move it, or use another folder")
    searched, held_out = (Captioning(options, coco, images[first::2]) for first in (0, 1))
    assistant, start = load_for(options, folder / "search")
    depth = assistant.model.config.get_text_config().num_hidden_layers
    drawn = search.candidates(start, depth, options.candidates, options.seed)
    given = {"stock": assistant.stock(start), "start": start}
    arms = given | {f"candidate{n}": settings for n, settings in enumerate(drawn, 1)}

    tallies = searched.tallies(assistant, arms, folder / "search")
    winner = search.best({arm: tally.scores() for arm, tally in tallies.items()})
    # More images or candidates may change the winner, whose rows must then be its own.
    earlier = arms_of(stored_run(folder / "held-out")).get("tuned", arms[winner])
    tuned = "tuned" if earlier == arms[winner] else f"tuned-{winner}"
    report = held_out.tallies(assistant, given | {tuned: arms[winner]}, folder / "held-out")
    report["tuned"] = report.pop(tuned)
    if PartialState().is_main_process:
        # Leave the defaults out, so that the file cannot turn another checkpoint's MCA off.
        found = {k: v for k, v in arms[winner].to_json().items() if v not in ("raster", None)}
        write_json(preset, found)
        print(f"{len(arms)} settings tried on {len(searched.images)} images")
        print(f"start: {summary(start)}\ntuned: {summary(arms[winner])}")
        print(f"\nOn {len(held_out.images)} other images:")
        print_scores(report)
        print(f"\nTo use the tuned settings: --preset {preset}")

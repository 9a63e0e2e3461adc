"""`tvai-mca bench`: time the operator or `generate` beside the peers, or tune the tiles."""

from argparse import Namespace

import torch

from tvai_mca.benchmarks import report
from tvai_mca.benchmarks.cases import MODEL_SUITES, SUITES
from tvai_mca.benchmarks.run import Run
from tvai_mca.cli.shapes import BENCH_SHAPE, give_json, given_shapes, place, text_stream
from tvai_mca.testing.machine import describe_machine
from tvai_mca.testing.problems import Shape


def run(options: Namespace) -> int:
    (device, dtype), shapes = place(options), given_shapes(options, BENCH_SHAPE)
    if options.tune:
        return _tune(options, device, shapes)
    suites = options.suites or [*MODEL_SUITES * (options.all and not shapes), *SUITES]
    if shapes and set(suites) & set(MODEL_SUITES):
        raise ValueError(f"a shape is for the suites {', '.join(SUITES)}; a model has its own")
    if options.resume and options.output is None:
        raise ValueError("--resume needs the --output folder of the earlier run")
    if not (shapes or options.all or options.quick):
        shapes = [BENCH_SHAPE]
    if options.output is not None:
        import matplotlib  # noqa: F401  (if it is missing, say so now and not after the run)

    how = options.peers, options.backend, options.quick, options.seed, options.minutes
    log = text_stream(options)
    results = Run(device, dtype, shapes, *how).suites(suites, options.output, options.resume, log)
    give_json(options, results)
    if options.output is not None:
        files = (report.path(options.output, results[0]["device"], end) for end in ("json", "png"))
        print("\nWrote {} and {}.".format(*files), file=log)
    return any(report.failed(case) for result in results for case in result["cases"].values())


def _tune(options: Namespace, device: torch.device, shapes: list[Shape] | None) -> int:
    from tvai_mca.benchmarks import tune  # which imports triton
    from tvai_mca.kernels import configs, tiles

    dtype, log = getattr(torch, options.dtype or "bfloat16"), text_stream(options)
    shapes = shapes or (tune.QUICK_SHAPES if options.quick else tune.SHAPES)
    winners = tune.Tuner(device, dtype, shapes, log, options.quick).run(resume=options.resume)
    path = tiles.tuned_path(configs.gpu(device).name)
    found = {"file": str(path), "tiles": {key: own._asdict() for key, own in winners.items()}}
    give_json(options, describe_machine(device, dtype, "triton") | found)
    print(f"\nThe winners are in {path}. Delete it to go back to the shipped tiles.", file=log)
    return 0

"""`caption --engine vllm`, and the benchmark."""

import json

from tests.vllm import checkpoints
from tests.vllm.engines import SMALL, picture
from tvai_mca.benchmarks import serving
from tvai_mca.cli import main


def test_caption_gives_what_it_gives_on_transformers(tmp_path, capsys):
    """Qwen's processor refuses the last picture for its shape."""
    model, photos = checkpoints.save("qwen2_5_vl", tmp_path / "model"), tmp_path / "photos"
    photos.mkdir()
    for seed in range(3):
        picture(seed).save(photos / f"{seed}.png")
    picture(0).resize((900, 4)).save(photos / "strip.png")
    command = f"caption {photos} --model {model} --dtype float32 --max-new-tokens 5 --alpha 0.9"

    def captions(name, *more):
        assert main([*command.split(), "--output", str(tmp_path / name), *more]) == 1
        assert "strip.png" in capsys.readouterr().err
        return (tmp_path / name).read_text()

    served = captions("vllm.jsonl", "--engine", "vllm", "--engine-options", json.dumps(SMALL))
    assert served == captions("transformers.jsonl")
    assert len(served.splitlines()) == 3


def test_the_benchmark_runs_beside_stock_vllm(tmp_path):
    model, options = checkpoints.save("llava", tmp_path), json.dumps(SMALL)
    sizes = ["--pictures", "1", "--new-tokens", "2", "--output", str(tmp_path / "serving.md")]
    serving.main(["--model", model, "--engine-options", options, "--rehearse", *sizes])
    timed = (tmp_path / "serving.md").read_text(encoding="utf-8").partition("× paired")[2]
    assert all(f"| {name} " in timed for name in ("stock", *serving.METHODS))

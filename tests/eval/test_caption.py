"""`tvai-mca caption`. Its files are tested on an engine that needs no model."""

import csv
import io
import json
import os
import shutil
import types
from pathlib import Path

import pytest
from PIL import Image

from tests.support.commands import SCENES, in_two_processes
from tvai_mca.benchmarks import captioning
from tvai_mca.cli import caption as command
from tvai_mca.cli import main
from tvai_mca.eval.engine import Answer, BadPictureError
from tvai_mca.eval.runner import lock
from tvai_mca.method.presets import Size, changed
from tvai_mca.method.settings import Settings

pytestmark = pytest.mark.xdist_group("commands")
each_format = pytest.mark.parametrize("output", ["c.jsonl", "c.csv"])
TEXT = 'é "{}×{}",\r\nok\u2028'


class SizeEngine:
    """A caption is the prompt, with the picture's width and height filled in."""

    def __init__(self):
        self.seen, self.batches_left = [], None

    def settings(self, **changes):
        return changed(Settings(), Size(32, 1), **changes)

    def identity(self):
        return {"dtype": "float32"}

    def answer(self, pictures, orders):
        if self.batches_left == 0:
            raise KeyboardInterrupt
        self.batches_left = self.batches_left and self.batches_left - 1
        for path in (path for path, own in pictures.items() if own.width > 200 * own.height):
            raise BadPictureError(path, "too thin")
        self.seen += [path.name for path in pictures]
        sizes = [own.size for own in pictures.values()]
        for order in orders:
            yield [Answer(ask.prompt.format(*sizes[ask.entry]), [0]) for ask in order.asks]


def photo(name, width, height=1, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (width, height)).save(name, "PNG", **options)


def rows_of(output):
    text = Path(output).read_bytes().decode("utf-8-sig")
    if output.endswith("csv"):
        return [(row["image"], row["caption"]) for row in csv.DictReader(io.StringIO(text, ""))]
    return [tuple(json.loads(line).values()) for line in text.split("\n")[:-1]]


@pytest.fixture
def engine(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for width in (1, 2, 3):
        photo(f"p/{width}.png", width)
    monkeypatch.setattr(command, "open_engine", lambda *_: own)
    return (own := SizeEngine())


@pytest.fixture
def caption(engine, capsys):
    def run(output, *options, paths=("p",), status=0):
        engine.seen.clear()
        words = "caption", *paths, "--output", output, "--prompt", TEXT, "--batch-size", 2, *options
        returned, (out, error) = main(list(map(str, words))), capsys.readouterr()
        assert returned == status, error
        return types.SimpleNamespace(out=out, error=error, seen=sorted(engine.seen))

    return run


WHOLE = [(f"p/{n}.png", TEXT.format(n, 1)) for n in (1, 2, 3)]


@each_format
def test_it_finds_each_picture_once_and_upright(caption, output):
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    photo("p/deep/er/A.JPG", 4, 9, exif=exif)
    for name in ("p/._1.png", "p/.cache/1.png", "p/1.png.bak", "loose"):
        photo(name, 5)
    Path("p/deep/loop").symlink_to(Path("p").absolute())
    done = caption(output, paths=("p", "p/deep", "./p/1.png", "loose"))
    more = [("p/deep/er/A.JPG", TEXT.format(9, 4)), ("loose", TEXT.format(5, 1))]
    assert rows_of(output) == WHOLE + more
    assert done.out == f"{output}: 5 captioned, 1 passed over as no picture\n"


@each_format
def test_it_does_only_what_is_missing_from_any_folder(caption, engine, output, monkeypatch):
    engine.batches_left = 1
    caption(output, status=130)
    assert rows_of(output) == WHOLE[:2]
    engine.batches_left = None
    photo("p/0.png", 7)
    monkeypatch.chdir("p")
    assert caption(f"../{output}", "--batch-size", 5, paths=".").seen == ["0.png", "3.png"]
    assert caption(f"../{output}", paths=".").out.endswith("0 captioned, 4 done before\n")
    assert sorted(rows_of(f"../{output}")) == [("p/0.png", TEXT.format(7, 1)), *WHOLE]


@each_format
def test_a_file_that_is_cut_at_any_byte_of_its_last_row_is_mended(caption, output):
    caption(output)
    whole = Path(output).read_bytes()
    for size in range(whole.index(b'"p/3.png') - 10 * (output == "c.jsonl"), len(whole)):
        Path(output).write_bytes(whole[:size])
        caption(output)
        assert rows_of(output) == WHOLE, whole[:size]


@each_format
def test_bad_pictures_are_named_and_counted_and_tried_again(caption, output):
    Path("p/empty.jpg").touch()
    Path("p/cut.png").write_bytes(Path("p/1.png").read_bytes()[:44])
    Path("p/gone.png").symlink_to("nowhere")
    os.mkfifo("p/pipe.png")
    photo("p/2 thin.png", 300)
    photo(os.fsdecode(b"p/caf\xe9.png"), 1)
    done = caption(output, status=1)
    assert done.out == f"{output}: 3 captioned, 6 unreadable\n"
    assert all(name in done.error for name in ("empty", "cut", "gone", "pipe", "thin", "caf"))
    assert rows_of(output) == WHOLE
    photo("p/empty.jpg", 8)
    assert caption(output, status=1).seen == ["empty.jpg"]


@each_format
def test_a_replaced_photo_is_captioned_again_and_a_touched_one_is_not(caption, output):
    caption(output)
    photo("p/1.png", 60)
    os.utime("p/2.png", (1, 1))
    done = caption(output)
    assert done.seen == ["1.png"]
    assert "1.png has changed" in done.error
    assert rows_of(output) == [*WHOLE[1:], ("p/1.png", TEXT.format(60, 1))]
    assert "1×1" in Path(f"{output}.run/removed.txt").read_text("utf-8")
    assert caption(output).seen == []


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (("--prompt", "Other."), "other prompt"),
        (("--preset", "generic"), "alpha, beta, gamma"),
        (("--max-new-tokens", 9), "other max_new_tokens"),
        (("--temperature", 1), "other seed, temperature"),
        (("--num-beams", 2), "other num_beams"),
    ],
)
def test_other_settings_are_refused_until_the_file_is_gone(caption, options, named):
    caption("c.csv")
    assert named in caption("c.csv", *options, status=1).error
    assert rows_of("c.csv") == WHOLE
    Path("c.csv").unlink()
    assert len(caption("c.csv", *options).seen) == 3


@each_format
@pytest.mark.parametrize("ran", [False, True])
@pytest.mark.parametrize("mine", [b"mine", b'{"image": "p/1.png", "label": 3}\n', b"\xff\xfe{\0"])
def test_a_file_that_is_not_ours_is_left_alone(caption, output, ran, mine):
    if ran:
        caption(output)
    Path(output).write_bytes(mine)
    assert output in caption(output, status=1).error
    assert Path(output).read_bytes() == mine
    assert Path(f"{output}.run").exists() == ran


def test_two_runs_do_not_write_one_file(caption):
    caption("c.csv")
    with lock(Path("c.csv.run")):
        assert "another run" in caption("c.csv", status=1).error


@pytest.mark.parametrize(
    ("text", "guarded"),
    [(text, True) for text in ("=1+1", " =A1", "+x", "- a dog", "@x", "'=x", "007", "1/2", "TRUE")]
    + [(text, False) for text in ("2 dogs", "'tis", "a=b", "")],
)
def test_text_stays_text_in_a_spreadsheet(caption, text, guarded):
    names = ["=cmd|' x'!A0.png", "'-1.png", 'a,"b";\n.png']
    for name in names:
        photo(name, 1)
    caption("c.csv", f"--prompt={text}", paths=names)
    expected = [f"'{names[0]}", f"'{names[1]}", names[2]]
    assert rows_of("c.csv") == [(name, "'" * guarded + text) for name in expected]
    assert caption("c.csv", f"--prompt={text}", paths=names).seen == []


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("apostrophe", ["'", ""])
def test_a_csv_goes_on_as_a_spreadsheet_saved_it(caption, delimiter, apostrophe):
    photo("=1.png", 1)
    caption("c.csv", paths=("p", "=1.png"))
    saved = f'Caption,stars,Image\n"two\nlines",5,p/3.png\n,,\nmine,,{apostrophe}=1.png\n,,p/1.png'
    Path("c.csv").write_text(saved := saved.replace(",", delimiter))
    assert caption("c.csv", paths=("p", "=1.png")).seen == ["2.png"]
    text = Path("c.csv").read_bytes().decode()
    assert text.startswith(saved + "\n")
    *_, last = csv.reader(io.StringIO(text, ""), delimiter=delimiter)
    assert last == [TEXT.format(2, 1), "", "p/2.png"]


def test_a_name_is_known_however_its_accents_are_spelled(caption):
    photo("p/caf\u00e9.png", 1)
    caption("c.csv")
    os.rename("p/caf\u00e9.png", "p/cafe\u0301.png")
    assert caption("c.csv").seen == []


def test_a_csv_saved_in_another_encoding_is_refused(caption):
    caption("c.csv")
    Path("c.csv").write_bytes("image,caption\np/1.png,café\n".encode("cp1252"))
    assert "line 2 is not UTF-8" in caption("c.csv", status=1).error


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("p --output c.txt", "must end in .jsonl or .csv"),
        ("q --output c.csv", "no file or folder q"),
        ("p/empty --output c.csv", "no picture in p/empty"),
        ("p --output c.csv --top-p 0.9", "--top-p needs a --temperature"),
        ("p --output c.csv --temperature 1 --num-beams 2", "does not sample"),
        ("p --output c.csv --temperature nan", "--temperature"),
    ],
)
def test_bad_options(cli, engine, words, named):
    Path("p/empty").mkdir()
    assert named in cli("caption", *words.split(), fails=True)
    assert os.listdir() == ["p"]


def test_captions_are_those_of_eval_and_can_be_scored(cli, model, chair, coco, synonyms, tmp_path):
    how = "--beta", 1, "--temperature", 1, "--top-k", 50, "--seed", 3
    cli(*chair, *how, "--output", tmp_path / "run")
    out = cli("caption", coco, *model, *how, "--device", "cpu", "--output", tmp_path / "c.jsonl")
    assert "5 captioned, 5 of them as long as --max-new-tokens allows" in out
    stored = map(json.loads, (tmp_path / "run/tvai.0.jsonl").read_bytes().splitlines())
    expected = {f"coco/val/{row['image_id']}.jpg": row["caption"] for row in stored}
    assert dict(rows_of(str(tmp_path / "c.jsonl"))) == expected
    scoring = "--coco", coco, "--synonyms", synonyms
    assert "5 captions of 5 images" in cli("score", "chair", tmp_path / "c.jsonl", *scoring)


def test_the_benchmark_runs_both_ways(model, coco, capsys):
    captioning.main(["speed", str(coco), "--photos=2", "--presets=off", *map(str, model)])
    loop, ours = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (loop[0], loop[-4], ours[0]) == ("loop", "1.00×", "caption")
    assert loop[-3] == ours[-3]  # words


@pytest.mark.slow
def test_two_processes_write_the_samples_that_a_resumed_one_does(cli, model, coco, tmp_path):
    how = *model, "--temperature", 1, "--batch-size", 2
    one, two, other = (str(tmp_path / f"{name}.csv") for name in ("one", "two", "other"))
    shutil.copy(coco / "val/11.jpg", coco / "val/again.jpg")
    cli("caption", coco / "val/13.jpg", *how, "--output", one)
    cli("caption", coco, *how, "--output", one)
    (coco / "val/0.jpg").touch()
    (coco / "val/00.jpg").touch()
    done = in_two_processes("caption", coco, *how, "--output", two, fails=True)
    assert f"{len(SCENES) + 1} captioned" in done
    assert "2 unreadable" in done
    assert sorted(rows_of(two)) == sorted(rows_of(one))
    assert len(dict(rows_of(one)).values()) == len({text for _, text in rows_of(one)})
    cli("caption", coco / "val/13.jpg", *how, "--seed", 1, "--output", other)
    assert rows_of(other)[0][1] != rows_of(one)[0][1]

import numpy as np
import pytest
from PIL import ExifTags, Image

from tvai_mca.eval.pictures import load_picture


@pytest.mark.parametrize(
    ("mode", "colour", "name", "expected"),
    [
        ("L", 100, "grey.png", (100, 100, 100)),
        ("I;16", 100 * 256, "deep.png", (100, 100, 100)),
        ("I;16", 100 * 256, "deep.pgm", (100, 100, 100)),
        ("I;16B", 0, "black.tiff", (0, 0, 0)),
        ("I", 100 * 2**23, "int32.tiff", (100, 100, 100)),
        ("F", 0.5, "float.tiff", (128, 128, 128)),
        ("F", 1.0, "float.pfm", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "print.tiff", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "clear.png", (255, 255, 255)),
        ("LA", (0, 0), "clear-grey.png", (255, 255, 255)),
        ("P", (9, 200, 30), "palette.gif", (9, 200, 30)),
    ],
)
def test_modes(tmp_path, mode, colour, name, expected):
    Image.new(mode, (4, 4), colour).save(tmp_path / name)
    assert load_picture(tmp_path / name).getpixel((0, 0)) == expected


@pytest.mark.parametrize(
    ("mode", "value"),
    [("I", 60_000), ("I", -5), ("I;16", 255), ("I;16", 4095), ("F", 200.0), ("F", float("nan"))],
)
def test_samples_that_would_be_all_black_or_white_are_refused(tmp_path, mode, value):
    Image.new(mode, (4, 4), value).save(tmp_path / "scan.tiff")
    with pytest.raises(OSError, match=r"scan\.tiff: its samples run"):
        load_picture(tmp_path / "scan.tiff")


def test_a_png_with_a_zeroed_tail_gets_one_line(cli, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "bad.png")
    data = path.read_bytes()
    path.write_bytes(data[:65_000].ljust(len(data), b"\0"))
    assert "bad.png" in cli("describe", path, fails=True)


def test_a_photo_taken_sideways_is_turned_upright(tmp_path):
    pixels, exif = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(load_picture(tmp_path / "a.png"), np.rot90(pixels, -1))


@pytest.mark.parametrize(
    ("kept", "message"), [(None, "No such file"), (900, "truncated"), (0, "identify")]
)
def test_a_bad_picture_gets_one_line(cli, coco, kept, message):
    path = coco / "bad.jpg"
    if kept is not None:
        path.write_bytes((coco / "val/11.jpg").read_bytes()[:kept])
    error = cli("describe", path, fails=True)
    assert "bad.jpg" in error
    assert message in error

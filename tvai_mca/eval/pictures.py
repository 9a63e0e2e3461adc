"""Opening a picture as a viewer would show it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tvai_mca.eval.engine import BadPictureError


def load_picture(path: Path) -> Image.Image:
    """Upright, in RGB, and over white where it is transparent."""
    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith(("I", "F")):  # converting would clip it to 8 bits, not scale it
            picture = _eight_bits(picture, stored.format)
        if not picture.has_transparency_data:
            return picture if picture.mode == "RGB" else picture.convert("RGB")
        picture = picture.convert("RGBA")
    except Image.UnidentifiedImageError:
        raise BadPictureError(path, "Pillow cannot identify its format") from None
    except Exception as error:  # Pillow's decoders raise many kinds, SyntaxError among them
        raise BadPictureError(path, getattr(error, "strerror", None) or error) from None
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def _eight_bits(picture: Image.Image, file_format: str | None) -> Image.Image:
    """White is 1 in floats, and else the integer type's largest value."""
    samples = np.asarray(picture)
    white = 1 if picture.mode == "F" else np.iinfo(samples.dtype).max
    if (file_format, picture.mode) == ("PPM", "I"):  # Pillow puts a deep PGM's 16 bits in 32
        white = 2**16 - 1
    low, high = samples.min(), samples.max()
    # Data such as 12 bits stored in 16 would come out black, and nothing says where its white is.
    if not 0 <= low <= high <= white or 0 < high < white / 16:
        raise ValueError(
            f"its samples run from {low:g} to {high:g} on a scale from 0 to {white}; "
            "save it with 8 bits per sample"
        )
    return Image.fromarray((samples / white * 256).clip(max=255).astype(np.uint8))

"""Opening a picture as a viewer would show it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps


def load_picture(path: Path) -> Image.Image:
    """Upright, in RGB, and over white where it is transparent."""
    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith(("I", "F")):  # converting would clip it to 8 bits, not scale it
            picture = _eight_bits(picture, stored.format)
        picture = picture.convert("RGBA")
    except Exception as error:  # Pillow's decoders raise many kinds, SyntaxError among them
        reason = getattr(error, "strerror", None) or error
        raise OSError(f"cannot read the picture {path}: {reason}") from None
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

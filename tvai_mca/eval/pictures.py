"""Opening a picture as a viewer would show it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps


def load_picture(path: Path) -> Image.Image:
    """Upright, in RGB, and over white where it is transparent."""
    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
    except (OSError, Image.DecompressionBombError) as error:
        raise OSError(
            f"cannot read the picture {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    if picture.mode.startswith("I;16"):  # converting would clip it to 8 bits, not scale it
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")

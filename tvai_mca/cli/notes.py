"""Telling the user something that does not end the command."""

import sys

from tqdm.auto import tqdm


def say(message: object) -> None:
    """One line, above any progress bar. A file's name in it need not be valid UTF-8."""
    text = str(message).encode(errors="backslashreplace").decode()
    tqdm.write(f"tvai-mca: {text}", file=sys.stderr)

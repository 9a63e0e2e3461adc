"""Learning what a model would give its decoder, without running that."""

from collections.abc import Callable
from typing import Any


class Probe(Exception):
    """Given as `tvai`, it stops a call at the decoder, and is raised with the decoder's inputs."""

    inputs: dict[str, Any]


def decoder_inputs(call: Callable[..., Any], /, *args: Any, **keywords: Any) -> dict[str, Any]:
    """What a call of the model, or of `generate`, gives the decoder first. It goes no further."""
    try:
        call(*args, **keywords, tvai=Probe())
    except Probe as probe:
        probe.__traceback__ = None  # whose frames hold the probe, and so would keep the model
        return {name: x for name, x in vars(probe).pop("inputs").items() if x is not probe}
    raise AssertionError("the model did not call its decoder")

"""The decode steps of one `generate`, replayed from a CUDA graph.

Python takes several times as long to launch a step's kernels as a GPU takes to run them. Steps that
were planned together differ only in a few small tensors, so one graph serves them all.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as modules
from torch.utils._pytree import tree_map_only

from tvai_mca.hf.decoding import graphs
from tvai_mca.hf.runtime.passes import Decode
from tvai_mca.hf.runtime.steps import Steps

Keywords = dict[str, Any]

# A capture costs about two steps, so the shortest answers go without.
_REHEARSED_STEP, _LEAST_REPLAYS = 2, 4
_CHANGING = ("input_ids", "position_ids", "tvai")
_STATELESS = ("torch", "transformers", "kernels", "peft")


class _Captured(NamedTuple):
    """`inputs` are the captured step's own tensors, which later steps overwrite."""

    replay: graphs.Job
    inputs: list[Tensor]


class Replay:
    """Runs a step as it is, then rehearses one, then captures one, for as long as they match."""

    def __init__(self, model: Any, steps: Steps) -> None:
        self._model, self._steps, self._device = model, steps, steps.position.device
        self._constants: Keywords = {}
        self._matching, self._rehearsed = 0, False
        self._captured: _Captured | None = None

    def run(self, forward: Callable[..., Any], keywords: Keywords) -> Any:
        step, job = keywords["tvai"], functools.partial(forward, **keywords)
        constants = {name: x for name, x in keywords.items() if name not in _CHANGING}
        # A new plan may come with new buffers, and beam search replaces recurrent states.
        constants |= {"planned": self._steps.planned, "states": step.sequence.states}
        if not _same(constants, self._constants):
            self._constants, self._matching, self._captured = constants, 0, None
        self._matching += 1
        inputs = [keywords["input_ids"], keywords["position_ids"], *_own_tensors(step)]

        if self._captured is not None:
            for old, new in zip(self._captured.inputs, inputs, strict=True):
                old.copy_(new)
        elif self._matching == _REHEARSED_STEP:
            left, self._rehearsed = self._steps.planned.stop - step.sequence.length, False
            with graphs.alone() as alone:
                if alone and left >= _LEAST_REPLAYS and _is_plain(self._model, self._device):
                    output, self._rehearsed = graphs.rehearse(job, self._device)
                    return output
        elif self._matching == _REHEARSED_STEP + 1 and self._rehearsed:
            with graphs.alone() as alone:
                if alone:
                    self._captured = _Captured(graphs.capture(job, self._device), inputs)
        if self._captured is None:
            return job()
        return tree_map_only(Tensor, Tensor.clone, self._captured.replay())

    def close(self) -> None:
        self._captured = None


def _own_tensors(step: Decode) -> list[Tensor]:
    tensors = [x for plan, columns in step.routes.value for x in (plan.rows, columns)]
    offsets = None if step.stand_in is None else step.stand_in.offsets
    return tensors if offsets is None else [*tensors, offsets]


def _same(new: Keywords, old: Keywords) -> bool:
    return new.keys() == old.keys() and all(x is old[name] for name, x in new.items())


def _is_plain(model: Any, device: torch.device) -> bool:
    """Whether nothing is lost if the model's Python does not run: no hook, patch or offloading."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False
    if (quantiser := getattr(model, "hf_quantizer", None)) and not quantiser.is_compileable:
        return False  # its kernels may ignore the stream, and be left out of a graph
    weights: list[Tensor | None] = []
    hooks = [*modules._global_forward_pre_hooks.values(), *modules._global_forward_hooks.values()]
    unused = {model.get_encoder("image")} - {model}  # no step runs the tower
    for _, part in model.named_modules(memo=unused):
        weights += part._parameters.values()
        hooks += *part._forward_pre_hooks.values(), *part._forward_hooks.values()
        compiled = part._compiled_call_impl is not None
        if part.training or compiled or not _is_from(part.forward, _STATELESS):
            return False
    return all(_is_from(hook, ("transformers",)) for hook in hooks) and all(
        x is None or (type(x) is torch.nn.Parameter and x.device == device) for x in weights
    )


def _is_from(function: Any, packages: tuple[str, ...]) -> bool:
    """A wrapper has the module name of what it wraps, and the globals of its own author."""
    author = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return author in (*packages, "tvai_mca") and function.__module__.partition(".")[0] in packages

"""Holding a whole model to eager attention, by the rule that holds the operator."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tvai_mca import ops
from tvai_mca.benchmarks import two_pass
from tvai_mca.benchmarks.two_pass import Method
from tvai_mca.hf.config import active_config, configure, size_of
from tvai_mca.hf.models.families import family_of
from tvai_mca.hf.runtime.observer import Sight, observe
from tvai_mca.method.grids import Run
from tvai_mca.plan import Call
from tvai_mca.testing.parity import Parity, compare, measure, upstream
from tvai_mca.unfused import eager_call

_NEW_TOKENS = 4


class ModelCheck:
    """`inputs` are a left-padded batch. The model's own settings are left as they are."""

    def __init__(self, model: Any, inputs: Mapping[str, Any], backend: str | None) -> None:
        self.model, self.inputs, self.backend = model, inputs, backend
        self.config, own = active_config(model), configure(model)
        layers = range(size_of(self.config).depth)
        self.on = Method(0.5, 0.5, 1.2, layers, layers, gains=own.gains, biases=own.biases)

    def cases(self) -> dict[str, Callable[[], list[Parity]]]:
        cases = {
            "off equals stock": lambda: self._logits(Method(), self._stock),
            "on equals two passes": lambda: self._logits(self.on, self._two_passes),
            "its own q, k and v": self._layers,
        }
        if not isinstance(family_of(self.config).grids, str):
            cases["MCA equals two passes"] = lambda: self._logits(self._mca(), self._two_passes)
        return cases

    def _generate(self, method: Method, new_tokens: int = _NEW_TOKENS) -> Any:
        settings = dict(vars(method))
        settings["positions"] = "manhattan" if settings.pop("grids") else "raster"
        settings["backend"] = self.backend
        return _generate(self.model, self.inputs, new_tokens, tvai=settings)

    def _logits(self, method: Method, oracle: Callable[..., Tensor]) -> list[Parity]:
        """The oracle is fed our tokens. For 16 bits, its float32 run stands for the truth."""
        output, dtype = self._generate(method), self.model.dtype
        tokens = output.sequences[:, -len(output.logits) :]
        eager = oracle(dtype, method, tokens)
        exact = eager if dtype == torch.float32 else oracle(torch.float32, method, tokens)
        actual = torch.stack(output.logits, dim=1)
        return [measure(actual.to(dtype), exact, eager.to(dtype), "logits")]

    def _stock(self, dtype: torch.dtype, method: Method, tokens: Tensor) -> Tensor:
        model, inputs = self._eager(dtype)
        steps = iter(tokens.T)

        def force(ids: Tensor, scores: Tensor) -> Tensor:
            return torch.nn.functional.one_hot(next(steps), scores.shape[1]).log()

        output = _generate(model, inputs, tokens.shape[1], logits_processor=[force])
        return torch.stack(output.logits, dim=1)

    def _two_passes(self, dtype: torch.dtype, method: Method, tokens: Tensor) -> Tensor:
        model, inputs = self._eager(dtype)
        runner, steps = two_pass.TwoPass(two_pass.install(model), inputs, method), []
        for step in range(tokens.shape[1]):
            runner(tokens[:, :step])
            steps.append(runner.logits)
        return torch.stack(steps, dim=1)

    def _eager(self, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
        """A copy of the model, which shares the weights that have this dtype, and its inputs."""

        def cast(x: Any) -> Any:
            return x.detach().to(dtype) if getattr(x, "dtype", None) == self.model.dtype else x

        weights = {id(p): torch.nn.Parameter(cast(p), False) for p in self.model.parameters()}
        model = copy.deepcopy(self.model, weights | {id(b): cast(b) for b in self.model.buffers()})
        configure(model, positions="raster")
        model.set_attn_implementation("eager")
        return model, {name: cast(x) for name, x in self.inputs.items()}

    def _mca(self) -> Method:
        family = family_of(self.config)
        assert not isinstance(family.grids, str)
        ids = family.token_ids(self.config)
        rows = (
            itertools.groupby(row, ids.__contains__) for row in self.inputs["input_ids"].tolist()
        )
        runs = [Run(len(list(run)), False) for row in rows for is_image, run in row if is_image]
        return dataclasses.replace(
            self.on, grids=family.grids(self.model.base_model, runs, self.inputs)
        )

    def _layers(self) -> list[Parity]:
        """Real models have sinks and outliers that random inputs lack."""
        worst: dict[str, Parity] = {}
        for gamma, new_tokens in ((1, 1), (self.on.gamma, 2)):
            with observe(self.config, _Judge(worst, prefills=gamma == 1)):
                self._generate(dataclasses.replace(self.on, gamma=gamma), new_tokens)
        return list(worst.values())


def _generate(model: Any, inputs: Mapping[str, Any], new_tokens: int, **options: Any) -> Any:
    greedy = {"do_sample": False, "num_beams": 1, "eos_token_id": None}
    kept = {"return_dict_in_generate": True, "output_logits": True}
    return model.generate(**inputs, max_new_tokens=new_tokens, **greedy, **kept, **options)


class _Judge:
    """Holds each layer's call to the reference, and keeps each result's worst layer."""

    def __init__(self, worst: dict[str, Parity], prefills: bool) -> None:
        self.worst, self.prefills = worst, prefills

    def begin(self, sight: Sight) -> bool:
        return True

    def prefill(self, layer: int, group: int, call: Call, backend: str) -> None:
        if self.prefills:
            self._judge(call, backend, upstream(call.q, call.k), "prefill")

    def decode(self, layer: int, call: Call, backend: str) -> Tensor:
        return self._judge(call, backend, None, "decode")

    def end(self, new_tokens: int) -> None:
        pass

    def _judge(self, call: Call, backend: str, d_out: Tensor | None, name: str) -> Tensor:
        def with_inputs(function: Callable[[Call], Tensor]) -> Callable[..., Tensor]:
            return lambda q, k, v: function(call._replace(q=q, k=k, v=v, out=None))

        ours = functools.partial(ops.attend, backend=backend)
        results, parities = compare(with_inputs(ours), with_inputs(eager_call), call[:3], d_out)
        for parity in parities:
            parity = parity._replace(name=name if parity.name == "output" else parity.name)
            self.worst[parity.name] = max(parity, self.worst.get(parity.name, parity), key=_badness)
        return results[0]


def _badness(parity: Parity) -> tuple[bool, float]:
    return not parity.passed, parity.error / (parity.allowed or 1)

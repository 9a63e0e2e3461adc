"""TVAI, PAI, VCD and MCA as their authors run them: eager n×n attention, and the whole model twice.

It is the baseline for `generate` and the oracle for the model tests, so it imports nothing from
tvai_mca. It takes left-padded batches.
"""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.masking_utils import eager_mask

NAME = "two_pass_eager"


@dataclasses.dataclass(frozen=True)
class Method:
    """`grids` turns MCA on: (height, width, newline) of the batch's grids, repeated as needed.

    `gains` and `biases` are (layers, heads, 3), for the instruction, the image and the first token.
    `against` is "plain" for TVAI, "no_image" for PAI and "noisy_image" for VCD.
    """

    alpha: float = 0.0
    beta: float = 0.0
    gamma: float = 1.0
    text_layers: Container[int] = ()
    image_layers: Container[int] = ()
    instruction_start: int | Sequence[int] = 1
    grids: Sequence[tuple[int, int, bool]] = ()
    cutoff: float = 0.1
    gains: Tensor | None = None
    biases: Tensor | None = None
    against: str = "plain"


@dataclasses.dataclass
class _Pass:
    """What the attention function needs of one forward pass."""

    method: Method
    text: Tensor
    image: Tensor
    first: Tensor
    positions: Tensor | None
    weights: list[Tensor] | None


def _boost(last: Tensor, state: _Pass, layer: int) -> None:
    """Boost the last row's scores for the prompt's keys, (batch, heads, keys), in place."""
    method = state.method
    alpha = method.alpha if layer in method.text_layers else 0.0
    beta = method.beta if layer in method.image_layers else 0.0
    if method.gains is None and method.biases is None:
        for gain, keys in ((alpha, state.text), (beta, state.image)):
            if gain:
                last += gain * last.abs() * keys[:, None]
        return
    segments = torch.stack([state.text, state.image, state.first], dim=1).to(last)
    gains = last.new_tensor([[alpha, beta, 0.0]])
    if method.gains is not None:
        gains = gains + method.gains[layer].to(last)
    last += gains @ segments * last.clone().abs()  # the gradient needs the scores as they were
    if method.biases is not None:
        last += method.biases[layer].to(last) @ segments


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    state: _Pass = kwargs["two_pass"]
    group = q.shape[1] // k.shape[1]
    if group > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    s = q @ k.mT * kwargs["scaling"]
    if cap := kwargs.get("softcap"):
        s = cap * torch.tanh(s / cap)
    _boost(s[:, :, -1, : state.text.shape[1]], state, module.layer_idx)
    if state.positions is not None:
        theirs, own = state.positions[:, None, None], state.positions[:, None, -q.shape[2] :, None]
        window = kwargs.get("sliding_window") or math.inf
        s = s.masked_fill((theirs > own) | (theirs < 0) | (own - theirs >= window), -3e4)
    elif attention_mask is not None:
        s = s + attention_mask
    weights = s.softmax(dim=-1, dtype=torch.float32).to(q.dtype)
    if state.weights is not None:
        state.weights.append(weights)
    return (weights @ v).transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, eager_mask)


def install(model: Any) -> Any:
    """Switch the model's language model to the eager method.

    Towers keep their attention, if it is one that transformers ships.
    """
    config = model.config
    choices = {"": "eager" if "text_config" in config.sub_configs else NAME}
    for name in config.sub_configs:
        if (part := getattr(config, name)) is not None:
            own = part._attn_implementation or "eager"
            choices[name] = own if own.startswith(("eager", "flash", "flex")) else "sdpa"
    model.set_attn_implementation(choices | {"text_config": NAME} if config.sub_configs else NAME)
    return model


def _new_cache(config: Any) -> Any:
    """The model's own kind of cache, but no layer evicts the prompt, whose masks line up."""
    cache = transformers.DynamicCache(config=config)
    for i, layer in enumerate(cache.layers):
        if type(layer) is DynamicSlidingWindowLayer:
            cache.layers[i] = DynamicLayer()
    return cache


def _stock_positions(model: Any, ids: Tensor, inputs: dict[str, Any]) -> Tensor:
    """The prompt's position ids in `generate`. Some models drop them, and count padding too."""
    positions = model._prepare_position_ids_for_generation(ids, inputs)
    step = model.prepare_inputs_for_generation(ids, position_ids=positions)
    if step.get("position_ids") is None:
        return torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    return step["position_ids"]


class TwoPass:
    """Call it with the tokens so far, and it returns the next token's scores.

    The scores are the authors': contrasted log-probabilities, and -inf where a token is cut off.
    Afterwards `logits` holds the boosted model's logits plus `shift`, the contrast's term.
    `marks` are the tokens that PAI's second prompt loses with the image.
    """

    def __init__(
        self, model: Any, inputs: dict[str, Any], method: Method, marks: Sequence[int] = ()
    ) -> None:
        self.model, self.method, self.inputs = model, method, dict(inputs)
        image = self.inputs.pop("image_mask", None)
        if image is None:
            ids = self.inputs["input_ids"]
            names = ("image_token_id", "video_token_id")
            image = sum(ids == (getattr(model.config, name, None) or -1) for name in names)
        self.mask = self.inputs.pop("attention_mask", torch.ones_like(image)).long()
        count = self.mask.cumsum(dim=1) - 1
        start = torch.tensor(method.instruction_start, device=count.device).view(-1, 1)
        after_sink = (self.mask > 0) & (count > 0)
        self.image = image.bool() & after_sink
        self.text = ~image.bool() & after_sink & (count >= start)
        self.first = (self.mask > 0) & (count == 0)
        self.positions = _mca_positions(image.bool(), self.mask, method) if method.grids else None
        self.position_ids = count.clamp(min=0)
        if self.positions is not None:
            self.position_ids = self.positions.clamp(min=0)
        elif "input_ids" in self.inputs:
            keywords = self.inputs | {"attention_mask": self.mask}
            self.position_ids = _stock_positions(model, self.inputs["input_ids"], keywords)
        self.other: TwoPass | None = None  # a second branch that has its own prompt
        if method.gamma != 1 and method.against == "noisy_image":
            self.other = TwoPass(model, _noisy(inputs), Method(grids=method.grids))
        elif method.gamma != 1 and method.against == "no_image":
            text = _text_alone(self.inputs, (self.mask > 0) & ~image.bool(), marks)
            self.other = TwoPass(getattr(model, "language_model", model), text, Method())
        self.branches = [method, Method()][: 1 + (method.gamma != 1 and self.other is None)]
        self.caches = [_new_cache(model.config) for _ in self.branches]
        self.seen: Tensor | None = None
        self.weights: list[Tensor] | None = None  # set to a list to collect the boosted model's

    def forward(self, branch: Method, **keywords: Any) -> Any:
        """Run the prompt through the model, without contrast."""
        return self._run(self.model, branch, self.inputs | keywords)

    @torch.no_grad()
    def __call__(self, input_ids: Tensor) -> Tensor:
        model, inputs, copies = self.model, self.inputs, len(input_ids) // len(self.mask)
        if self.seen is not None:
            self._follow(input_ids)
            model = getattr(model, "language_model", model)
            inputs = {"input_ids": input_ids[:, -1:]}
        cache = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"
        logits = [
            self._run(model, branch, inputs | {cache: own, "use_cache": True, "logits_to_keep": 1})
            .logits[:, -1]
            .float()
            for branch, own in zip(self.branches, self.caches, strict=True)
        ]
        self.seen = input_ids
        if copies > 1:
            rows = torch.arange(len(self.mask), device=self.mask.device).repeat_interleave(copies)
            self._select(rows)
            logits = [own[rows] for own in logits]
        if self.other is not None:
            logits.append(self.other(input_ids))
        self.logits, boosted = logits[0], logits[0].log_softmax(dim=-1)
        if len(logits) == 1:
            return boosted
        self.shift = (self.method.gamma - 1) * (boosted - logits[1].log_softmax(dim=-1))
        self.logits = logits[0] + self.shift
        return (boosted + self.shift).masked_fill(self.unlikely(boosted), -math.inf)

    def unlikely(self, scores: Tensor) -> Tensor:
        """Which tokens the cut-off takes, given the boosted model's scores."""
        return (scores - scores.amax(dim=-1, keepdim=True)).exp() < self.method.cutoff

    def greedy(self, new_tokens: int) -> Iterator[Tensor]:
        """Yield each step's tokens. Like `generate`, it looks at them on the host each time."""
        ids = self.mask[:, :0]
        for _ in range(new_tokens):
            ids = torch.cat([ids, self(ids).argmax(dim=-1, keepdim=True)], dim=1)
            yield ids[:, -1].cpu()

    def _run(self, model: Any, branch: Method, inputs: dict[str, Any]) -> Any:
        weights = self.weights if branch is self.method else None
        state = _Pass(branch, self.text, self.image, self.first, self.positions, weights)
        ours = {"position_ids": self.position_ids, "two_pass": state}
        if not hasattr(model, "qformer"):
            return model(**inputs, attention_mask=self.mask, **ours)
        # The Q-Former would take these position ids for its own.
        with model.language_model.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | ours), with_kwargs=True
        ):
            return model(**inputs, attention_mask=self.mask)

    def _follow(self, input_ids: Tensor) -> None:
        """Put each row on the caches of the row that it continues, and count in its new token."""
        assert self.seen is not None
        if not torch.equal(input_ids[:, :-1], self.seen):
            group = torch.arange(len(input_ids), device=input_ids.device) // self.copies
            same = (input_ids[:, None, :-1] == self.seen).all(dim=2) & (group[:, None] == group)
            self._select(same.int().argmax(dim=1))
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        self.position_ids = self.position_ids[..., -1:] + 1
        if self.positions is not None:
            self.position_ids = self.positions.amax(dim=1, keepdim=True) + 1
            self.positions = torch.cat([self.positions, self.position_ids], dim=1)

    @property
    def copies(self) -> int:
        prompt = self.inputs["input_ids" if "input_ids" in self.inputs else "inputs_embeds"]
        return len(self.mask) // len(prompt)

    def _select(self, rows: Tensor) -> None:
        for cache in self.caches:
            cache.reorder_cache(rows)
        self.mask, self.text, self.image = self.mask[rows], self.text[rows], self.image[rows]
        self.first, self.position_ids = self.first[rows], self.position_ids[..., rows, :]
        self.positions = None if self.positions is None else self.positions[rows]


_OUTPUT_FIELDS = transformers.modeling_outputs.BaseModelOutputWithPast.__dataclass_fields__


def _text_alone(inputs: dict[str, Any], kept: Tensor, marks: Sequence[int]) -> dict[str, Any]:
    """A batch of only the `kept` tokens, as short as they allow."""
    if marks:
        kept = kept & ~torch.isin(inputs["input_ids"], inputs["input_ids"].new_tensor(marks))
    names = ("input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids")
    given = {name: x for name, x in inputs.items() if name in (*names, "moe_mm_token_type_ids")}
    given |= {"attention_mask": kept.long(), "image_mask": ~kept}
    return {
        name: torch.nn.utils.rnn.pad_sequence(
            [row[own] for row, own in zip(x, kept, strict=True)], True, padding_side="left"
        )
        for name, x in given.items()
    }


def _noisy(inputs: dict[str, Any]) -> dict[str, Any]:
    """The images after the steps of forward diffusion from 0 to 500."""
    remaining = 1.0
    for step in range(501):
        remaining *= 1 - (1e-5 + (5e-3 - 1e-5) / (1 + math.exp(6 - 12 * step / 999)))
    noisy = dict(inputs)
    for name, x in inputs.items():
        if "pixel_values" in name or name == "image_patches":
            noise = torch.randn_like(x, dtype=torch.float32, memory_format=torch.contiguous_format)
            if x.ndim == 5:  # padding stays blank
                noise[(x == 0).all(dim=(2, 3, 4))] = 0
            noisy[name] = (remaining**0.5 * x.float() + (1 - remaining) ** 0.5 * noise).to(x.dtype)
    return noisy


def _mca_positions(image: Tensor, mask: Tensor, method: Method) -> Tensor:
    """Manhattan positions, and -1 for padding."""
    grids, batch = itertools.cycle(method.grids), []
    for is_image, real in zip(image.tolist(), mask.tolist(), strict=True):
        row: list[int] = []
        while len(row) < len(real):
            start = max(row, default=-1) + 1
            if not is_image[len(row)]:
                row.append(start if real[len(row)] else -1)
                continue
            height, width, newline = next(grids)
            for r in range(height):
                row += [
                    start + min(r, height - 1 - r) + min(c, width - 1 - c) for c in range(width)
                ]
                row += row[-1:] * newline
        batch.append(row)
    return torch.tensor(batch, device=image.device)

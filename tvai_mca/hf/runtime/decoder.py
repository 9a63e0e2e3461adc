"""The wrapper around a decoder. It takes the mask and the cache away, and gives it a `Pass`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tvai_mca.hf.compat import CACHE, implementation, option, pop_cache
from tvai_mca.hf.config import NAME, check_mca_applies
from tvai_mca.hf.models.anatomy import anatomy_of
from tvai_mca.hf.models.decoders import check_vouched_for
from tvai_mca.hf.models.families import family_of
from tvai_mca.hf.runtime.cache import adopt, new_cache
from tvai_mca.hf.runtime.pairs import paired_course, paired_inputs
from tvai_mca.hf.runtime.passes import Decode, Prefill
from tvai_mca.hf.runtime.position_ids import position_ids, sample_starts
from tvai_mca.hf.runtime.prefill import Course, chart, plan_prefill, rows_to_run
from tvai_mca.hf.runtime.refusals import check_inputs
from tvai_mca.hf.runtime.request import OURS, Handover, Request, by_name
from tvai_mca.hf.runtime.rows import Rows, take
from tvai_mca.hf.runtime.sequence import Checkpoint
from tvai_mca.method.branch import OwnPrompt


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


class _Planned(NamedTuple):
    request: Request
    course: Course
    prefill: Prefill
    rows: Rows
    cache: Any
    keywords: dict[str, Any]
    return_dict: bool


def run(stock: Callable[..., Any], decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
    sent = kwargs.get("tvai")
    if isinstance(sent, Decode):
        output = stock(decoder, *args, **kwargs | {CACHE: sent.stand_in, "return_dict": True})
        if sent.sequence is not None and sent.sequence.paired:
            hidden = _by_branch(output.last_hidden_state)
            return _replaced(output, None, hidden, lambda states: states[1::2])
        if sent.stand_in is None and output.hidden_states is None:
            return output
        return _replaced(output, None, output.last_hidden_state, lambda states: states[:, -1:])
    if isinstance(sent, Probe):
        sent.inputs = by_name(decoder, "forward", args, kwargs)
        raise sent
    if (name := implementation(decoder.config)) is None:
        raise ValueError(
            "this model's attention was reset, as it is when its config goes into another one; "
            "call set_attn_implementation, and give the other a copy"
        )
    if name != NAME:
        check_mca_applies(decoder.tvai_config, name)
        return stock(decoder, *args, **kwargs)
    planned = _plan(decoder, by_name(decoder, "forward", args, kwargs))
    return _finish(decoder, planned, stock(decoder, **planned.keywords))


@torch.compiler.disable
def _plan(decoder: Any, inputs: dict[str, Any]) -> _Planned:
    config, family = decoder.tvai_config, family_of(decoder.tvai_config)
    check_vouched_for(decoder)
    if not isinstance(request := inputs.get("tvai"), Request):
        request = Request.of_call(decoder, config, inputs)
    keywords = {name: x for name, x in inputs.items() if name not in OURS}
    given_cache, given_positions = pop_cache(keywords), keywords.pop("position_ids", None)
    check_inputs(keywords, decoder, request.model, family.blocks_of(config))
    like = keywords["inputs_embeds" if keywords.get("input_ids") is None else "input_ids"]
    (batch, count), device = like.shape[:2], like.device

    anatomy, cache = anatomy_of(decoder), _cache(decoder, given_cache, keywords)
    sequence = None if cache is None else adopt(cache, anatomy)
    past = 0 if sequence is None else sequence.length
    opens = sample_starts(request, given_positions, batch, range(past, past + count))
    if opens.any():
        if given_cache is not None or anatomy.recurrent:
            raise ValueError(
                f"{NAME} takes packed samples only without a cache or recurrent layers"
            )
        cache = sequence = None
    course = chart(decoder, request, sequence, opens)
    new = Rows.pop(keywords, family.per_token, position_ids(given_positions, course).to(device))
    if isinstance(branch := course.branch, OwnPrompt) and request.generating is not None:
        course = paired_course(course, branch)
        new = paired_inputs(new, keywords, branch, request.generating.noisy, family)
    rows = rows_to_run(course, new, sequence.checkpoint if sequence else None, decoder)
    prefill = plan_prefill(course, decoder, request, anatomy, sequence, device)

    real = take(course.history.tokens.real, course.row_tokens) if anatomy.recurrent else None
    return_dict = option(keywords, decoder.config, "return_dict")
    keywords.pop("logits_to_keep", None)  # Gemma 4 would drop rows that the plan counts on
    keywords |= rows.inputs | {
        "position_ids": rows.position_ids,
        "attention_mask": None if real is None else real.to(device),
        CACHE: prefill.stand_in,
        "use_cache": False,
        "return_dict": True,
        "tvai": prefill,
    }
    return _Planned(request, course, prefill, rows, cache, keywords, return_dict)


@torch.compiler.disable
def _finish(decoder: Any, planned: _Planned, output: Any) -> Any:
    """Only now does the sequence take the pass in. Return the rows that the caller asked for."""
    request, course, prefill, rows, cache, _, return_dict = planned
    sequence, twins, hidden = prefill.sequence, course.twins, output.last_hidden_state
    if sequence is not None:
        states = {} if prefill.stand_in is None else prefill.stand_in.states
        checkpoint = _checkpoint(decoder, planned)
        sequence.commit(course.history, checkpoint, states, twins.width if twins else 0)
    if request.generating is not None and course.ends_prompt:
        position = rows.take(course.last_rows[:, :1]).position_ids + 1
        if course.history.scheme != "raster":  # the largest position so far, plus one
            tokens = course.history.tokens
            position = tokens.resize(tokens.length + 1).positions()[:, -1:].to(position)
        assert sequence is not None
        sequence.prompt_length = sequence.length
        sequence.paired = isinstance(course.branch, OwnPrompt)
        request.handover = Handover(prefill, position)
        hidden = take(hidden, course.last_rows)
        hidden = _by_branch(hidden) if sequence.paired else hidden
    else:
        hidden = _new_rows(hidden, course)
    output = _replaced(output, cache, hidden, lambda states: _new_rows(states, course))
    return output if return_dict else output.to_tuple()


def _checkpoint(decoder: Any, planned: _Planned) -> Checkpoint | None:
    _, course, prefill, rows, *_ = planned
    assert prefill.sequence is not None
    if course.generated and (old := prefill.sequence.checkpoint) is not None:
        earlier = old.rows.cut(0, course.past - old.token)
        return old._replace(rows=earlier.join(rows.map(Tensor.detach), decoder.embed_tokens))
    if not course.boosts or course.twins is not None:
        return None
    token, stand_in = course.first_changed, prefill.stand_in
    kept = rows.cut(token - course.first).map(lambda x: x.detach().clone())  # not views of a prompt
    return Checkpoint(token, kept, (stand_in and stand_in.saved) or {})


def _new_rows(states: Tensor, course: Course) -> Tensor:
    """From (B, rows, width), the new tokens' states; in contrast, those of the boosted branch."""
    n_rows = course.history.tokens.length - course.first
    if course.twins is None:
        return states[1::2] if course.branch else states[:, course.past - course.first :]
    index = torch.arange(course.row_tokens.shape[1], device="cpu").repeat(len(states), 1)
    twinned = course.twins.tokens - course.first
    index = index.scatter(1, twinned.where(twinned >= 0, n_rows), index[:, n_rows:])
    return take(states, index[:, course.past - course.first : n_rows])


def _by_branch(states: Tensor) -> Tensor:
    """From a row for each of 2B paired entries to (B, 2, width), as a token and its twin have."""
    return states.reshape(-1, 2, states.shape[2])


def _replaced(output: Any, cache: Any, hidden: Tensor, pick: Callable[[Tensor], Tensor]) -> Any:
    fields = dict(output) | {CACHE: cache, "last_hidden_state": hidden}
    if output.hidden_states is not None:
        fields["hidden_states"] = tuple(x if x is None else pick(x) for x in output.hidden_states)
    return type(output)(**fields)


def _cache(decoder: Any, given: Any, keywords: dict[str, Any]) -> Any:
    if decoder.training and decoder.gradient_checkpointing and torch.is_grad_enabled():
        if given is not None and given.get_seq_length():
            raise ValueError("a filled cache cannot be continued under gradient checkpointing")
        return None
    return new_cache() if given is None and option(keywords, decoder.config, "use_cache") else given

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
from tvai_mca.hf.runtime.cache import adopt, new_cache, sequence_of
from tvai_mca.hf.runtime.loop import Loop, agrees_with_mask, conditions_of
from tvai_mca.hf.runtime.outputs import by_branch, new_rows, replaced
from tvai_mca.hf.runtime.pairs import paired_course, paired_inputs
from tvai_mca.hf.runtime.passes import Decode, Pass, Prefill
from tvai_mca.hf.runtime.position_ids import next_position_ids, position_ids, sample_starts
from tvai_mca.hf.runtime.prefill import Course, chart, plan_prefill, rows_to_run
from tvai_mca.hf.runtime.probe import Probe
from tvai_mca.hf.runtime.refusals import check_inputs
from tvai_mca.hf.runtime.request import OURS, Handover, Request, by_name
from tvai_mca.hf.runtime.rows import Rows, take
from tvai_mca.hf.runtime.sequence import Checkpoint, Sequence
from tvai_mca.hf.runtime.steps import Steps
from tvai_mca.method.branch import OwnPrompt


class _Planned(NamedTuple):
    """The decoder's keywords, and what takes the pass in and gives the caller's output.

    allocates: whether it makes a static cache's buffers, which would break a graph in every layer.
    """

    keywords: dict[str, Any]
    finish: Callable[[Any], Any]
    allocates: bool = False


def run(stock: Callable[..., Any], decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
    sent = kwargs.get("tvai")
    if isinstance(sent, Decode):
        output = stock(decoder, *args, **kwargs | {CACHE: sent.stand_in, "return_dict": True})
        if sent.sequence is not None and sent.sequence.paired:
            hidden = by_branch(output.last_hidden_state)
            return replaced(output, None, hidden, lambda states: states[1::2])
        if sent.stand_in is None and output.hidden_states is None:
            return output
        return replaced(output, None, output.last_hidden_state, lambda states: states[:, -1:])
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
    inputs = by_name(decoder, "forward", args, kwargs)
    planned = _plan(decoder, inputs)
    if planned.allocates:
        output = _run_uncompiled(stock, decoder, planned)
    else:
        output = _finish(planned, stock(decoder, **planned.keywords))
    return output if option(inputs, decoder.config, "return_dict") else output.to_tuple()


@torch.compiler.disable
def _plan(decoder: Any, inputs: dict[str, Any]) -> _Planned:
    config = decoder.tvai_config
    if not isinstance(request := inputs.get("tvai"), Request):
        request = Request.of_call(decoder, config, inputs)
    keywords = {name: x for name, x in inputs.items() if name not in OURS}
    cache, blocks = pop_cache(keywords), family_of(config).blocks_of(config)
    check_inputs(keywords, decoder, request.model, blocks)
    conditions = conditions_of(decoder, request, _tokens(keywords), blocks)
    sequence = sequence_of(cache)
    in_loop = sequence and sequence.loop and sequence.loop.conditions == conditions
    if sequence is not None and in_loop and agrees_with_mask(sequence, request):
        return _plan_step(decoder, sequence, keywords, cache)
    return _plan_prefill(decoder, request, keywords, cache, conditions)


@torch.compiler.disable
def _finish(planned: _Planned, output: Any) -> Any:
    return planned.finish(output)


@torch.compiler.disable
def _run_uncompiled(stock: Callable[..., Any], decoder: Any, planned: _Planned) -> Any:
    return planned.finish(stock(decoder, **planned.keywords))


def _plan_step(decoder: Any, sequence: Sequence, keywords: dict[str, Any], cache: Any) -> _Planned:
    loop, states, history = sequence.loop, sequence.states, sequence.history
    assert loop is not None
    assert history is not None
    step, ids = loop.steps.next(sequence)
    if (given := keywords.pop("position_ids", None)) is not None and history.scheme == "raster":
        ids = given.to(ids.device).expand(*given.shape[:-2], *ids.shape[-2:])
    rows = Rows.pop(keywords, family_of(decoder.tvai_config).per_token, ids)
    # The step changes recurrent states in place, so they are lost if it is interrupted.
    sequence.loop, sequence.states = None, None if states else states

    def finish(output: Any) -> Any:
        if (old := sequence.checkpoint) is not None:
            sequence.checkpoint = old.extended(sequence.length, rows, decoder.embed_tokens)
        sequence.length, sequence.loop, sequence.states = sequence.length + 1, loop, states
        return replaced(output, cache, output.last_hidden_state, lambda hidden: hidden)

    return _Planned(_for_pass(keywords, rows, step, None), finish)


def _plan_prefill(
    decoder: Any,
    request: Request,
    keywords: dict[str, Any],
    given_cache: Any,
    conditions: tuple[Any, ...] | None,
) -> _Planned:
    check_vouched_for(decoder)
    family, like = family_of(decoder.tvai_config), _tokens(keywords)
    given_positions = keywords.pop("position_ids", None)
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

    def finish(output: Any) -> Any:
        hidden = _commit(decoder, request, course, prefill, rows, output.last_hidden_state)
        tokens = course.history.tokens
        if sequence is not None and conditions and course.generated and tokens.real[:, -1].all():
            position = next_position_ids(course, None).to(device)
            blocks = family.blocks_of(decoder.tvai_config)
            sequence.loop = Loop(conditions, Steps(prefill, position, 0, blocks))
        return replaced(output, cache, hidden, lambda states: new_rows(states, course))

    real = None
    if anatomy.recurrent:
        real = take(course.history.tokens.real, course.row_tokens).to(device)
    stores = () if sequence is None else sequence.stores
    allocates = any(store.static and not store.buffers for store in stores)
    return _Planned(_for_pass(keywords, rows, prefill, real), finish, allocates)


def _tokens(keywords: dict[str, Any]) -> Tensor:
    return keywords["inputs_embeds" if keywords.get("input_ids") is None else "input_ids"]


def _for_pass(
    keywords: dict[str, Any], rows: Rows, own: Pass, real: Tensor | None
) -> dict[str, Any]:
    """`real` marks the rows that are not padding, for recurrent layers."""
    keywords.pop("logits_to_keep", None)  # Gemma 4 would drop rows that the plan counts on
    return {
        **keywords,
        **rows.inputs,
        "position_ids": rows.position_ids,
        "attention_mask": real,
        CACHE: own.stand_in,
        "use_cache": False,
        "return_dict": True,
        "tvai": own,
    }


def _commit(
    decoder: Any, request: Request, course: Course, prefill: Prefill, rows: Rows, hidden: Tensor
) -> Tensor:
    """Only now does the sequence take the pass in. Return the rows that the caller asked for."""
    sequence, twins, config = prefill.sequence, course.twins, decoder.tvai_config
    if sequence is not None:
        states = {} if prefill.stand_in is None else prefill.stand_in.states
        checkpoint = _checkpoint(decoder, course, prefill, rows)
        sequence.commit(course.history, checkpoint, states, twins.width if twins else 0)
    if request.generating is None or not course.ends_prompt:
        return new_rows(hidden, course)
    assert sequence is not None
    sequence.prompt_length, sequence.paired = sequence.length, isinstance(course.branch, OwnPrompt)
    last = course.last_rows
    position = next_position_ids(course, rows.take(last[:, :1]).position_ids).to(rows.position_ids)
    steps = Steps(prefill, position, request.generating.budget, family_of(config).blocks_of(config))
    request.handover = Handover(sequence, steps, prefill.observer)
    return by_branch(take(hidden, last)) if sequence.paired else take(hidden, last)


def _checkpoint(decoder: Any, course: Course, prefill: Prefill, rows: Rows) -> Checkpoint | None:
    assert prefill.sequence is not None
    if course.generated and (old := prefill.sequence.checkpoint) is not None:
        return old.extended(course.past, rows.map(Tensor.detach), decoder.embed_tokens)
    if not course.boosts or course.twins is not None:
        return None
    token, stand_in = course.first_changed, prefill.stand_in
    kept = rows.cut(token - course.first).map(lambda x: x.detach().clone())  # not views of a prompt
    return Checkpoint(token, kept, (stand_in and stand_in.saved) or {})


def _cache(decoder: Any, given: Any, keywords: dict[str, Any]) -> Any:
    if decoder.training and decoder.gradient_checkpointing and torch.is_grad_enabled():
        if given is not None and given.get_seq_length():
            raise ValueError("a filled cache cannot be continued under gradient checkpointing")
        return None
    return new_cache() if given is None and option(keywords, decoder.config, "use_cache") else given

"""Stock `generate` stays whole, and gives the two-pass method's scores in every mode."""

import dataclasses
import threading

import pytest
import torch
import transformers

from tests.support.devices import DEVICE, each_backend
from tests.support.models import (
    BOOST,
    TVAI,
    assert_matches_two_pass,
    assert_same,
    continued,
    each_method,
    generate,
    oracle,
    ours,
    with_mca,
)
from tvai_mca.benchmarks import two_pass
from tvai_mca.benchmarks.tiny_models import make_batch, make_model
from tvai_mca.hf.compat import CACHE


def test_first_token_is_boosted_and_contrasted_on_every_call():
    model, batch = ours("llava"), make_batch("llava", "3I4")
    first, second = generate(model, batch, 1), generate(model, batch, 1)
    assert_matches_two_pass(first, oracle("llava"), batch, TVAI)
    assert torch.equal(first.logits[0], second.logits[0])


@each_method
@pytest.mark.parametrize("prompt", ["5I", "2I3I2", "2II3", "I4", "6", "1"])
def test_images_anywhere(method, prompt):
    batch = make_batch("llava", prompt, "3I2")
    assert_matches_two_pass(generate(ours("llava", method), batch), oracle("llava"), batch, method)


@each_method
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_row_equals_its_solo_run(method, side):
    model, prompts = ours("llava", method), ("9I4", "2I4", "4", "3I")
    together = generate(model, make_batch("llava", *prompts, side=side))
    for row, prompt in enumerate(prompts):
        assert_same(together, generate(model, make_batch("llava", prompt)), slice(row, row + 1))


@each_backend
@pytest.mark.parametrize("family", ["gemma3", "paligemma", "qwen2_vl"])
def test_right_padding_with_windows_prefixes_and_axes(family, backend):
    model = ours(family, backend=backend)
    together = generate(model, make_batch(family, "5I4", "2I1", side="right"), 3)
    assert_same(together, generate(model, make_batch(family, "2I1"), 3), slice(1, 2))


def test_instruction_start_counts_real_tokens():
    method, batch = (
        dataclasses.replace(TVAI, instruction_start=4),
        make_batch("llava", "9I4", "5I1"),
    )
    assert_matches_two_pass(generate(ours("llava", method), batch), oracle("llava"), batch, method)


def test_half_precision_sampling_with_padding_is_finite():
    batch = make_batch("llava", "9I4", "2I4")
    output = generate(ours("llava").half(), batch, do_sample=True)
    assert all(logits.isfinite().all() for logits in output.logits)


def test_long_generation_outgrows_what_was_reserved():
    batch = make_batch("llava", "3I4", "2I1")
    output = generate(ours("llava"), batch, 530)
    assert_matches_two_pass(output, oracle("llava"), batch, TVAI)


def test_streamer_stopping_criteria_and_processors_see_every_step():
    streamed, seen = [], []

    class Streamer(transformers.generation.BaseStreamer):
        def put(self, value):
            streamed.extend(value.flatten().tolist())

        def end(self):
            streamed.append(None)

    def processor(input_ids, scores):
        seen.append(scores.clone())
        return scores

    batch = make_batch("llava", "3I4")
    stop = batch["input_ids"].shape[1] + 3
    output = generate(
        ours("llava"),
        batch,
        9,
        streamer=Streamer(),
        logits_processor=[processor],
        stopping_criteria=[lambda ids, scores: torch.tensor([ids.shape[1] >= stop]).to(ids.device)],
    )
    assert streamed == [*output.sequences[0].tolist(), None]
    assert output.sequences.shape[1] == stop
    torch.testing.assert_close(tuple(seen), output.logits)
    assert_matches_two_pass(output, oracle("llava"), batch, TVAI)


@each_method
def test_no_mask_and_no_cache(method):
    model, batch = ours("llava", method), make_batch("llava", "3I4")
    bare = {name: value for name, value in batch.items() if name != "attention_mask"}
    assert_same(generate(model, bare, use_cache=False), generate(model, batch))
    with torch.no_grad():
        assert torch.equal(model(**bare, use_cache=False).logits, model(**batch).logits)


def test_generation_config_and_positional_ids():
    model, batch = ours("llava"), make_batch("llava", "3I4")
    config = transformers.GenerationConfig(max_length=28, use_cache=False)
    sequences = model.generate(batch["input_ids"], config, pixel_values=batch["pixel_values"])
    assert torch.equal(sequences, generate(model, batch, 5).sequences)
    assert config.use_cache is False


@pytest.mark.parametrize("method", [BOOST, TVAI], ids=["boost", "contrast"])
def test_hidden_states_are_the_boosted_models_in_the_users_order(method):
    method, batch = with_mca(method), make_batch("llava", "3I4")
    output = generate(ours("llava", method), batch, 2, output_hidden_states=True)
    reference, passes = two_pass.install(make_model("llava")), []
    reference.config.output_hidden_states = reference.config.text_config.output_hidden_states = True
    reference.register_forward_hook(lambda *args: passes.append(args[2].hidden_states))
    assert_matches_two_pass(output, reference, batch, method)
    boosted = tuple(passes[:: len(passes) // 2])  # each step runs the boosted model first
    torch.testing.assert_close(output.hidden_states, boosted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [1, 4, 8])
def test_chunked_prefill(size):
    model, batch = ours("llava"), make_batch("llava", "9", "5")
    assert_same(generate(model, batch, prefill_chunk_size=size), generate(model, batch))


def test_image_is_encoded_once_and_each_token_takes_one_forward():
    model, calls = ours("llava"), []
    model.model.vision_tower.register_forward_hook(lambda *_: calls.append("tower"))
    model.lm_head.register_forward_hook(lambda _, args, out: calls.append(args[0].shape[1]))
    generate(model, make_batch("llava", "3I4"), 4)
    assert calls == ["tower", 2, 2, 2, 2]


def test_what_a_subclass_changes_at_each_step_reaches_the_model():
    class Counting(transformers.LlavaForConditionalGeneration):
        def _update_model_kwargs_for_generation(self, outputs, model_kwargs, **options):
            updated = super()._update_model_kwargs_for_generation(outputs, model_kwargs, **options)
            return updated | {"step": updated.get("step", 0) + 1}

        def forward(self, input_ids=None, step=0, **keywords):
            seen.append(step)
            return super().forward(input_ids, **keywords)

    model, seen = Counting(ours("llava").config).eval().to(DEVICE), []
    generate(model, {"input_ids": make_batch("llava", "5")["input_ids"]}, 4)
    assert seen == [0, 1, 2, 3]


def test_two_models_and_two_threads_share_no_state():
    models = [ours("llava"), ours("llava", with_mca(BOOST))]
    jobs = [(model, make_batch("llava", prompt)) for model in models for prompt in ("3I4", "1II9")]
    expected, actual = [generate(*job, 20) for job in jobs], {}
    threads = [
        threading.Thread(target=lambda i=i: actual.update({i: generate(*jobs[i], 20)}))
        for i in range(len(jobs))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i, output in enumerate(expected):
        assert_same(actual[i], output)


def test_an_exception_leaves_nothing_behind():
    model, batch = ours("llava"), make_batch("llava", "3I4")

    def fail_late(input_ids, scores):
        if input_ids.shape[1] > 14:
            raise KeyError
        return scores

    cache, text = transformers.DynamicCache(), make_batch("llava", "9", "3")
    with pytest.raises(KeyError):
        generate(model, text, 9, logits_processor=[fail_late], **{CACHE: cache})
    assert_matches_two_pass(generate(model, batch), oracle("llava"), batch, TVAI)
    # The cache is an ordinary one again: it can lose a row, and go on.
    turn = {name: x[1:] for name, x in continued(text, generate(model, text, 7).sequences).items()}
    cache.batch_select_indices(torch.tensor([1]))
    assert_same(generate(model, turn, **{CACHE: cache}), generate(model, turn))

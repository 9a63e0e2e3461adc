"""Caches that users hold: second turns, prefixes, and compiled decoding."""

import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.devices import DEVICE, needs_gpu
from tests.support.models import (
    BOOST,
    TVAI,
    apply,
    assert_matches_two_pass,
    assert_same,
    cache_of,
    compiled,
    continued,
    each_method,
    generate,
    oracle,
    ours,
    per_token,
    with_mca,
)
from tvai_mca.benchmarks.tiny_models import IMAGE, make_batch, make_model
from tvai_mca.hf.compat import CACHE


@each_method
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("more", [[], [7, 8, 9]], ids=["resume", "question"])
def test_second_turn_equals_a_fresh_run(method, static, more):
    model, batch = ours("llava", method), make_batch("llava", "2I2", "1I1")
    options = {CACHE: transformers.StaticCache(model.config, 64)} if static else {}
    first = generate(model, batch, 5, **options)
    assert (batch["input_ids"].shape[1], cache_of(first).get_seq_length()) == (20, 24)
    assert cache_of(first).layers[0].keys.shape[2] == 24
    turn = continued(batch, first.sequences, more)
    second = generate(model, per_token(turn), **{CACHE: cache_of(first)})
    assert_same(second, generate(model, turn))


@each_method
def test_second_turn_with_a_new_image_and_only_the_new_ids(method):
    model, batch = ours("llava", method), make_batch("llava", "2I2")
    first = generate(model, batch, suppress_tokens=[IMAGE])
    turn, pixels = continued(batch, first.sequences, [*[IMAGE] * 16, 9]), -batch["pixel_values"]
    new = turn | {"input_ids": turn["input_ids"][:, 24:], "pixel_values": pixels}
    both = turn | {"pixel_values": torch.cat([batch["pixel_values"], pixels])}
    assert_same(generate(model, new, **{CACHE: cache_of(first)}), generate(model, both))


@each_method
@pytest.mark.parametrize("cut", [2, 18, 19], ids=["text", "image", "question"])
def test_one_cached_prefix_serves_many_prompts(method, cut):
    model, batch = ours("llava", method), make_batch("llava", "2I4")
    prefix = {"input_ids": batch["input_ids"][:, :cut]}
    rest = per_token(batch) if cut > 2 else batch
    with torch.no_grad():
        pixels = batch["pixel_values"] if cut > 2 else None
        cache = cache_of(model(**prefix, pixel_values=pixels, use_cache=True))
    for _ in range(2):
        assert_same(generate(model, rest, **{CACHE: copy.deepcopy(cache)}), generate(model, batch))


@each_method
def test_cropped_repeated_and_reset_caches(method):
    model, batch = ours("llava", method), make_batch("llava", "2I4")
    first = generate(model, batch)
    cache = cache_of(first)
    cache.crop(-7)
    cache.batch_repeat_interleave(2)
    twice = {name: value.repeat(2, 1) for name, value in per_token(batch).items()}
    assert_same(generate(model, twice, **{CACHE: cache}), first, slice(1, 2))
    cache.reset()
    assert_same(generate(model, batch, **{CACHE: cache}), first)


@each_method
@pytest.mark.parametrize("passes", [0, 2], ids=["prefill", "decode"])
def test_an_interrupted_turn_leaves_a_sound_cache(method, passes):
    model, batch, seen = ours("llava", method), make_batch("llava", "2I4"), []

    def interrupt(*_):
        seen.append(1)
        if len(seen) > passes:
            raise KeyboardInterrupt

    first = generate(model, batch, suppress_tokens=[IMAGE])
    turn, cache = continued(batch, first.sequences, [7, 8]), {CACHE: cache_of(first)}
    hook = model.model.language_model.layers[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        generate(model, per_token(turn), **cache, suppress_tokens=[IMAGE])
    hook.remove()
    longer = generate(model, turn, 3, suppress_tokens=[IMAGE]).sequences
    turn = continued(batch, longer, [9])
    assert_same(generate(model, per_token(turn), **cache), generate(model, turn))


def test_a_cache_outlives_inference_mode_and_autocast():
    model, batch = ours("llava"), make_batch("llava", "2I4")
    for mode in (torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16)):
        with mode:
            cache = cache_of(generate(model, batch, 20))
        cache.crop(1 - cache.get_seq_length())  # all but one token, whose rounding hardly shows
        output, fresh = generate(model, batch, 1, **{CACHE: cache}), generate(model, batch, 1)
        assert torch.equal(output.sequences, fresh.sequences)


@pytest.mark.parametrize(("method", "cached"), [(TVAI, 9), (with_mca(TVAI), 2)])
def test_an_image_mask_covers_tokens_cached_without_one(method, cached):
    model, ids = ours("llama", method), make_batch("llava", "2I4")["input_ids"]
    batch = {"input_ids": ids, "image_mask": ids == IMAGE}
    cache = cache_of(model(ids[:, :cached], use_cache=True))
    assert_same(generate(model, batch, **{CACHE: cache}), generate(model, batch))


def test_caches_pass_to_and_from_stock_attention():
    model, stock, batch = ours("llava"), make_model("llava", "sdpa"), make_batch("llava", "2I4")
    for filler, reader in ((model, stock), (stock, model)):
        first = generate(filler, batch, suppress_tokens=[IMAGE])
        turn = continued(batch, first.sequences, [7, 8])
        second = generate(reader, per_token(turn), **{CACHE: cache_of(first)})
        assert_same(second, generate(reader, turn))


def test_a_prefix_that_ends_in_an_image_is_refused_where_layers_add_features():
    model, batch = ours("qwen3_vl"), make_batch("qwen3_vl", "2I4")
    text = per_token(batch)
    prefix = batch | {name: value[:, :9] for name, value in text.items()}
    cache = cache_of(model(**prefix, use_cache=True))
    with pytest.raises(ValueError, match="prefix that ends with text"):
        generate(model, text, **{CACHE: cache})


def test_a_cache_that_cannot_be_continued_is_refused():
    model, batch = ours("llava"), make_batch("llava", "2I4")
    more = batch["input_ids"][:, -2:]
    with torch.no_grad():
        foreign = cache_of(make_model("llava", "sdpa")(**batch, use_cache=True))
        with pytest.raises(ValueError, match="filled by another attention"):
            model(more, **{CACHE: foreign})
        raster = cache_of(model(**batch, use_cache=True))
        apply(model, with_mca(TVAI))
        with pytest.raises(ValueError, match="manhattan positions"):
            model(more, **{CACHE: raster})


@each_method
def test_static_cache_of_64_slots_equals_the_dynamic_one(method):
    model, batch = ours("llava", method), make_batch("llava", "2I2", "7")
    cache = transformers.StaticCache(model.config, max_cache_len=64)
    for _ in range(2):
        assert_same(generate(model, batch, **{CACHE: cache}), generate(model, batch))
        cache.reset()


@pytest.mark.parametrize("method", [TVAI, with_mca(TVAI)], ids=["raster", "mca"])
def test_window_of_four_keys(method):
    batch, text = make_batch("llava", "2I2", "5"), {"model_type": "mistral", "sliding_window": 4}
    output = generate(ours("llava", method, **text), batch, 9)
    assert_matches_two_pass(output, oracle("llava", **text), batch, method)


def test_cache_holds_one_prompt():
    batch = make_batch("llava", "9" * 50 + "I4")
    layer = cache_of(generate(ours("llava"), batch, 30)).layers[0]
    assert layer.keys.untyped_storage().nbytes() < 1.2 * layer.keys.nbytes


def test_decode_steps_copy_no_keys():
    class Copies(TorchDispatchMode):
        sizes = ()

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function.__name__.startswith(("cat", "clone", "copy_", "index_copy.", "scatter")):
                self.sizes += (result.numel(),)
            return result

    copies, model, batch = Copies(), ours("llava"), make_batch("llava", "9" * 50 + "I4")

    def forget_the_prefill(input_ids, scores):
        if input_ids.shape[1] == batch["input_ids"].shape[1] + 1:
            copies.sizes = ()
        return scores

    with copies:
        keys = (
            cache_of(generate(model, batch, logits_processor=[forget_the_prefill])).layers[0].keys
        )
    assert 0 < max(copies.sizes) < keys.numel() / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("llava", with_mca(TVAI)),
        ("llava", BOOST),
        ("smolvlm", TVAI),
        ("gemma3", TVAI),
        ("qwen2_5_vl", TVAI),
    ],
)
def test_decoding_compiles_once_as_one_graph(family, method):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model, options = ours(family, method), compiled(backend)
    for prompts in (("9I4", "2I4"), ("3I2", "2I1"), ("1I5", "1I5")):
        batch = make_batch(family, *prompts)
        output = generate(model, batch, 12, **options)
        assert_matches_two_pass(output, oracle(family), batch, method)
    (graph,) = graphs
    names = [str(node.target) for node in graph.graph.nodes]
    assert sum("tvai_mca.attention" in name for name in names) == 3
    assert not {"item", "tolist", "cpu", "nonzero"} & set(names)


@pytest.mark.slow
def test_functionalised_decoding_updates_the_cache():
    batch = make_batch("llava", "3I4")
    output = generate(ours("llava"), batch, **compiled("aot_eager"))
    assert_matches_two_pass(output, oracle("llava"), batch, TVAI)


class Graphs(list):
    """A backend for torch.compile, which notes the operations of a graph each time that it runs."""

    def __call__(self, graph, inputs):
        operations = [str(node.target) for node in graph.graph.nodes]
        return lambda *args: self.append(operations) or graph.forward(*args)

    def attentions(self):
        counts = (sum("tvai_mca.attention" in name for name in graph) for graph in self)
        return [count for count in counts if count]

    def allocate(self):
        """A CUDA graph's next replay would overwrite a cache that was made inside it."""
        return any("new_empty" in graph for graph in self)


@pytest.mark.slow
@pytest.mark.parametrize("given", [False, True], ids=["generate's", "user's"])
def test_steps_are_still_compiled_after_a_prefill_in_chunks(given):
    model, batch, graphs = ours("llava"), make_batch("llava", "9", "5"), Graphs()
    options = compiled(lambda *args: graphs(*args), fullgraph=False)  # generate copies an object
    if given:
        options |= {"cache_implementation": None, CACHE: transformers.StaticCache(model.config, 64)}
    output = generate(model, batch, prefill_chunk_size=5, **options)
    assert_same(output, generate(model, batch))
    # Every layer in each chunk and step, but for a first chunk that allocates the user's cache.
    assert graphs.attentions() == [3] * (len(output.logits) + 1 - given)
    assert any("index_copy_" in graph for graph in graphs)
    assert not graphs.allocate()


@pytest.mark.slow
@pytest.mark.parametrize(("part", "attentions"), [("model", [3, 3]), ("layer", [1, 1, 1])])
def test_the_users_own_compilation_leaves_a_static_cache_outside_its_graphs(part, attentions):
    model, batch, graphs = ours("llava"), make_batch("llava", "9", "5"), Graphs()
    expected, module = generate(model, batch, 3), model
    if part == "layer":
        module = model.get_decoder().layers[0]
    torch.compiler.reset()
    module.forward = torch.compile(module.forward, backend=graphs)
    cache = {CACHE: transformers.StaticCache(model.config, 64)}
    assert_same(generate(model, batch, 3, disable_compile=True, **cache), expected)
    assert graphs.attentions() == attentions
    assert not graphs.allocate()


@pytest.mark.parametrize("backend", ["torch", "reference"])
def test_steps_that_read_the_host_are_not_compiled_on_cuda(monkeypatch, backend):
    model, batch = ours("llava", backend=backend), make_batch("llava", "3I4")
    monkeypatch.setattr(type(model.model.language_model), "device", torch.device("cuda"))
    graphs = []
    output = generate(model, batch, **compiled(lambda graph, _: graphs.append(graph) or graph))
    assert not graphs
    assert_matches_two_pass(output, oracle("llava"), batch, TVAI)


@needs_gpu
def test_cuda_graphs():
    model, options = ours("llava"), compiled(mode="reduce-overhead")
    for prompt in ("9I4", "2I4"):
        batch = make_batch("llava", prompt)
        assert_matches_two_pass(generate(model, batch, 12, **options), oracle("llava"), batch, TVAI)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@needs_gpu
def test_a_decode_step_never_waits_for_the_gpu():
    model = ours("llava")

    def watch(module, args, kwargs):
        torch.cuda.set_sync_debug_mode("error" if kwargs["input_ids"].shape[1] == 2 else "default")

    model.register_forward_pre_hook(watch, with_kwargs=True)
    model.register_forward_hook(
        lambda *_: torch.cuda.set_sync_debug_mode("default"), always_call=True
    )
    assert len(generate(model, make_batch("llava", "3I4")).logits) == 5

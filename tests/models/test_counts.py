"""What a GPU would feel, counted without one: launches, copies and waits for the device."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.devices import needs_triton
from tests.support.models import BOOST, NAME, PAI, TVAI, cache_of, generate, ours, with_mca
from tvai_mca.benchmarks.tiny_models import DEPTH, IMAGE, make_batch
from tvai_mca.hf.compat import CACHE
from tvai_mca.hf.runtime.passes import attention

HOST = torch.device("cpu")


class Work(TorchDispatchMode):
    """Lists the operations that compute or copy, which views and allocations do not."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and "empty" not in function.__name__:
            self.names.append(function.__name__.partition(".")[0])
        return function(*args, **kwargs or {})


@pytest.fixture
def work(monkeypatch):
    """For each call of our attention, its kernels, which are not run, and all else that it does."""
    from tvai_mca.kernels import cache, decode, forward

    calls = []

    def launch(kernel, *args):
        calls[-1].names.append(kernel.fn.__name__)

    def counted(*args, **kwargs):
        calls.append(Work())
        with calls[-1]:
            out = attention(*args, **kwargs)[0].contiguous()  # as the model makes it next
        return out.zero_(), None

    for module in (cache, decode, forward):
        monkeypatch.setattr(module, "launch", launch)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, NAME, counted)
    return lambda: [call.names for call in calls]


@needs_triton
@pytest.mark.parametrize(
    "method", [BOOST, TVAI, with_mca(TVAI), PAI], ids=["boost", "tvai", "mca", "pai"]
)
@pytest.mark.parametrize("splits", [1, 3])
def test_a_decode_step_is_one_launch_a_layer_and_two_if_the_keys_are_split(
    work, monkeypatch, method, splits
):
    monkeypatch.setattr("tvai_mca.kernels.decode.count_splits", lambda *_: splits)
    generate(ours("llava", method, "triton"), make_batch("llava", "3I4", "2I1"), 4)
    assert work()[DEPTH:] == [["decode_kernel"] + ["merge_kernel"] * (splits > 1)] * 3 * DEPTH


@needs_triton
@pytest.mark.parametrize("family", ["llava", "gemma3", "glm4v"])
def test_a_contrast_prefill_writes_the_cache_once_and_copies_nothing_else(work, family):
    model, batch = ours(family, TVAI, "triton"), make_batch(family, "7I4", "2I1")
    generate(model, batch, 1)
    assert work() == [["index_copy_", "index_copy_", "forward_kernel"]] * DEPTH


@needs_triton
@torch.no_grad()
def test_a_hand_written_loop_launches_as_little_as_generate(work, monkeypatch):
    monkeypatch.setattr("tvai_mca.kernels.decode.count_splits", lambda *_: 1)
    model, batch = ours("llava", BOOST, "triton"), make_batch("llava", "3I4")
    cache = cache_of(model(**batch, use_cache=True))
    for _ in range(3):
        model(input_ids=batch["input_ids"][:, -1:], **{CACHE: cache})
    assert work()[DEPTH:] == [["decode_kernel"]] * 3 * DEPTH


class Crossings(TorchDispatchMode):
    """Counts what passes between the host and the meta device, which stands for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_item = function is torch.ops.aten._local_scalar_dense.default
        if (is_item or (kwargs or {}).get("device") == HOST) and given and given[0].is_meta:
            self.count += 1
            return function(torch.ones_like(given[0], device=HOST), **kwargs or {})
        result = function(*args, **kwargs or {})  # any other read of a meta tensor raises
        tensors = [x for x in (*given, *tree_leaves(result)) if isinstance(x, torch.Tensor)]
        self.count += len({x.device for x in tensors if x.ndim}) > 1
        return result


@pytest.mark.parametrize(
    ("family", "method"),
    [("llama", BOOST), ("llama", with_mca(BOOST)), ("lfm2", BOOST)],
    ids=["raster", "mca", "recurrent"],
)
@torch.no_grad()
def test_a_hand_written_loop_neither_reads_the_device_nor_uploads(monkeypatch, family, method):
    text = {"layer_types": ["conv", "full_attention", "conv"]} if family == "lfm2" else {}
    model, ids = ours(family, method, **text).to("meta"), make_batch("llava", "3I4")["input_ids"]
    ids, token, counts = ids.cpu(), torch.empty(1, 1, dtype=torch.long, device="meta"), []
    # torch.tensor(..., device=) uploads too, where no dispatch mode sees it.
    tensor = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda x, device=None, **kw: tensor(x, **kw).to(device))
    with Crossings() as crossings:
        cache = cache_of(model(ids.to("meta"), image_mask=ids == IMAGE, use_cache=True))
        for _ in range(8):
            crossings.count = 0
            model(input_ids=token, **{CACHE: cache})
            counts.append(crossings.count)
    assert all(counts[:2]), "the first step checks the call, and the second plans those that follow"
    assert counts[2:] == [0] * 6

"""The engine on the Triton kernels, with CUDA graphs or a stand-in for them."""

import collections

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.exceptions import VLLMValidationError
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, prepare_inputs_to_capture

from tests.support.devices import needs_gpu
from tests.vllm import checkpoints
from tests.vllm.engines import DEFAULT, ask, assert_answers, engine, expected, mixed, tables

ROWS = 8


@torch.inference_mode()
def imitate_graphs(runner):
    """Pad every batch. Replay decode steps from what was captured once, as a CUDA graph does."""
    manager, state, modes = runner.cudagraph_manager, runner.model_state, collections.Counter()
    tables = runner.input_buffers, runner.block_tables, runner.attn_groups, runner.kv_cache_config
    metadata, slots = prepare_inputs_to_capture(ROWS, ROWS, state, *tables, full_cudagraph=True)
    inputs = {"input_ids": None, "positions": runner.input_buffers.positions[:ROWS]}
    inputs |= {"inputs_embeds": state.dummy_inputs_embeds(ROWS)}
    inputs |= state.prepare_dummy_inputs(ROWS, ROWS)

    def replay(_):
        with set_forward_context(metadata, runner.vllm_config, num_tokens=ROWS, slot_mapping=slots):
            return runner.model(**inputs)

    def dispatch(n_requests, n_tokens, tokens_each, *args, **kwargs):
        whole = tokens_each == 1
        mode = CUDAGraphMode.FULL if whole else CUDAGraphMode.PIECEWISE
        modes[mode] += 1
        n_rows = -(-n_tokens // ROWS) * ROWS
        return BatchExecutionDescriptor(mode, n_rows, num_reqs=ROWS if whole else None)

    assert replay(None).isfinite().all()
    manager.dispatch, manager.run_fullgraph = dispatch, replay
    return modes


def requests():
    """Those with contrast end first, which leaves steps that a whole graph can run."""
    asks = mixed(2)
    return [
        asks[0],
        asks[4],
        asks[3]._replace(method=DEFAULT, tokens=5),
        asks[1]._replace(tokens=4),
    ]


@pytest.mark.parametrize("positions", ["raster", "manhattan"])
def test_padded_and_replayed_steps(positions, tmp_path):
    family = "gemma3" if positions == "manhattan" else "qwen3_vl"
    model, settings = checkpoints.save(family, tmp_path), tables() | {"positions": positions}
    options = {"max_num_batched_tokens": 64, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    with engine(model, settings | {"backend": "triton"}, **options) as llm:
        (modes,) = llm.collective_rpc(lambda worker: imitate_graphs(worker.model_runner))
        outputs = ask(llm, requests())
    assert_answers(outputs, model, requests(), settings)
    assert modes[CUDAGraphMode.FULL] >= 2 <= modes[CUDAGraphMode.PIECEWISE]


def test_a_compiled_model_with_mca_and_short_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    monkeypatch.setattr("tvai_mca.vllm.state._AT_ONCE", 2)
    model, settings = checkpoints.save("llava", tmp_path), tables() | {"positions": "manhattan"}
    options = {"compilation_config": {"mode": "VLLM_COMPILE", "backend": "eager"}}
    options |= {
        "max_model_len": None,
        "scheduling_policy": "priority",
        "max_num_batched_tokens": 19,
    }
    with engine(model, settings, enforce_eager=False, **options) as llm:
        assert_answers(ask(llm, mixed()), model, mixed(), settings)
        assert "num_kv_heads=2" in llm.apply_model(repr)[0]
        llm.llm_engine.vllm_config.scheduler_config.max_num_scheduled_tokens = 12
        with pytest.raises(VLLMValidationError, match="image's 16 tokens see each other"):
            ask(llm, mixed()[:1])


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_vllms_own_defaults(dtype, tmp_path, monkeypatch):
    """With its memory profile, its CUDA graphs and its own process. 16 bits may flip a token."""
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    model, asks = checkpoints.save("llava", tmp_path), requests() + mixed(12)
    options = {"enforce_eager": False, "kernel_config": {}, "kv_cache_memory_bytes": None}
    with engine(model, tables(), dtype=dtype, gpu_memory_utilization=0.3, **options) as llm:
        outputs = ask(llm, asks)
    if dtype == "float32":
        assert_answers(outputs, model, asks, tables())
    for output, own in zip(outputs, asks, strict=True):
        best = next(iter(output.outputs[0].logprobs[0].values())).logprob
        assert best == pytest.approx(expected(model, own, tables())[2][0].max().item(), abs=0.3)

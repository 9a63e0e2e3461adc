"""Completing the config of an engine that runs our attention, or refusing it."""

import importlib
import os
from types import ModuleType
from typing import Any

from tvai_mca.hf.config import has_mca, settings_of
from tvai_mca.hf.install.wrap import Stock, wrap
from tvai_mca.hf.models.template import note_location, template_of
from tvai_mca.vllm import KEY, WORKER, require_release
from tvai_mca.vllm.service import Service

# tests/vllm holds each to transformers.
FAMILIES = ("llava", "idefics3", "smolvlm", "internvl", "qwen2_5_vl", "qwen3_vl", "gemma3")


def install(arg_utils: ModuleType) -> None:
    wrap(arg_utils.EngineArgs, "create_engine_config", _create_config)


def _create_config(stock: Stock, args: Any, /, *others: Any, **keywords: Any) -> Any:
    given = args.additional_config if isinstance(args.additional_config, dict) else {}
    if KEY in given or args.worker_cls == WORKER:
        return _our_config(lambda: stock(args, *others, **keywords), args, given)
    config = stock(args, *others, **keywords)
    if has_mca(config.model_config.hf_config):  # importing us takes its marks off
        raise ValueError(
            "this model was saved with MCA positions, which vLLM alone would ignore. Use "
            "`tvai-mca serve`, or give vllm.LLM the keywords of tvai_mca.vllm.engine_options()."
        )
    return config


def _our_config(create: Stock, args: Any, given: dict[str, Any]) -> Any:
    require_release()
    if KEY not in given or args.worker_cls != WORKER:
        raise ValueError("worker_cls and additional_config must both be those of engine_options()")
    _refuse(_unsupported_options(args))
    importlib.import_module("transformers.modeling_utils")  # then a config's marks and tables load
    importlib.import_module("tvai_mca.vllm.attention")
    importlib.import_module("tvai_mca.vllm.admission").install()
    args.attention_backend = "CUSTOM"
    if args.max_model_len is None:  # as long as fits: windowed layers keep more keys than stock's
        args.max_model_len = -1
    config = create()
    _refuse(_unsupported_config(config))

    scheduler = "AsyncScheduler" if config.scheduler_config.async_scheduling else "Scheduler"
    config.scheduler_config.scheduler_cls = f"tvai_mca.vllm.scheduler.{scheduler}"
    config.additional_config = given | {KEY: _service(config, given[KEY]["changes"]).to_json()}
    return config


def _service(config: Any, changes: dict[str, Any]) -> Service:
    from vllm.transformers_utils.processor import cached_processor_from_config

    model = config.model_config
    if model.hf_config.model_type not in FAMILIES:
        raise ValueError(
            f"tvai_mca serves {', '.join(FAMILIES)} models in transformers' format, and this "
            f"is {model.hf_config.model_type}"
        )
    settings = settings_of(model.hf_config, changes)
    cached_processor_from_config(model)  # which downloads the chat template
    note_location(model.hf_config.name_or_path, {"revision": model.revision})
    return Service(model.hf_config, settings, template_of(model.hf_config))


def _unsupported_options(args: Any) -> dict[str, Any]:
    plugins = os.environ.get("VLLM_PLUGINS", KEY).split(",")
    context_parts = args.prefill_context_parallel_size * args.decode_context_parallel_size
    return {
        "speculative decoding": args.speculative_config,
        "a KV connector": args.kv_transfer_config or args.kv_offloading_size,
        "an encoder-cache connector": args.ec_transfer_config,
        "a quantised cache": args.kv_cache_dtype != "auto",
        "LoRA adapters; merge yours into the model": args.enable_lora,
        "prompt embeddings": args.enable_prompt_embeds,
        "pipeline parallelism": args.pipeline_parallel_size > 1,
        "data parallelism; start a server for each replica": args.data_parallel_size > 1,
        "context parallelism": context_parts > 1,
        "another attention backend": args.attention_backend not in (None, "CUSTOM"),
        "another scheduler": args.scheduler_cls,
        "the Rust front end": os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0",
        f"VLLM_PLUGINS without {KEY}": KEY not in plugins,
    }


def _unsupported_config(config: Any) -> dict[str, Any]:
    from vllm.platforms import current_platform as platform

    model, parallel = config.model_config, config.parallel_config
    return {
        "speculative decoding": config.speculative_config,
        "a quantised cache": config.cache_config.cache_dtype != "auto",
        "--prefix-match-unit": config.cache_config.prefix_match_unit,
        "a backend for each kind of layer": config.attention_config.backend_per_kind,
        "micro-batching": parallel.use_ubatching,
        "batch-sharded sampling": parallel.enable_batch_sharded_sampling,
        "a pooling model": model.runner_type != "generate",
        "recurrent layers": model.is_hybrid,
        "--model-impl transformers": model.using_transformers_backend(),
        "a batch of one token": config.scheduler_config.max_num_batched_tokens < 2,
        f"{platform.device_name} devices": not (platform.is_cuda_alike() or platform.is_cpu()),
    }


def _refuse(features: dict[str, Any]) -> None:
    if found := [name for name, is_on in features.items() if is_on]:
        raise ValueError(f"tvai_mca cannot serve with {', or with '.join(found)}")

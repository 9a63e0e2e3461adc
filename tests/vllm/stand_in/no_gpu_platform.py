"""Lets vLLM's CUDA wheel run its GPU model runner on a CPU, in Triton's interpreter."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum


def _top_k_top_p(logits, k, p):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel has no C++ for a CPU. Most of it is only looked up."""
        torch.ops._C.cpu_topk_topp_exact = _top_k_top_p
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.cuda.get_device_capability = lambda *_: (9, 0)  # which stock's attention asks
        for name in ("gelu_quick", "gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"):
            setattr(torch.ops._C, name, None)

    @classmethod
    def register_triton_kernel_overrides(cls):
        """The CPU's replacements for the runner's Triton kernels are C++ too."""

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, *args, **kwargs):
        return (selected_backend or AttentionBackendEnum.TRITON_ATTN).get_path()

    @classmethod
    def get_device_communicator_cls(cls):
        module = "vllm.distributed.device_communicators.base_device_communicator"
        return f"{module}.DeviceCommunicatorBase"

    @classmethod
    def check_and_update_config(cls, config):
        """Keep the async scheduler and the graph's split at attention, which a CPU would drop."""
        compilation, asynchronous = (
            config.compilation_config,
            config.scheduler_config.async_scheduling,
        )
        mode, backend = compilation.mode, compilation.backend
        super().check_and_update_config(config)
        config.scheduler_config.async_scheduling = asynchronous
        compilation.mode, compilation.backend = mode, backend
        compilation.custom_ops, compilation.compile_sizes = ["none"], []
        for name, value in vars(compilation.pass_config).items():  # the fusions are for CUDA
            setattr(compilation.pass_config, name, False if value is True else value)

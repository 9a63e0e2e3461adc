"""Our operator as one of vLLM's attention backends. It also writes the cache."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention import backend
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from tvai_mca import ops
from tvai_mca.plan import Call, Fresh
from tvai_mca.vllm.batch import Step


class Attention(backend.AttentionImpl):
    """One layer. `bind` gives it what stays the same from step to step."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Any,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **others: Any,
    ) -> None:
        others |= {"ALiBi": alibi_slopes, "shared keys": kv_sharing_target_layer_name}
        others["a quantised cache"] = None if kv_cache_dtype == "auto" else kv_cache_dtype
        if odd := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"tvai_mca cannot serve attention with {', '.join(odd)}")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale = head_size, scale
        self.window, self.softcap = sliding_window, logits_soft_cap or None

    def bind(self, gains: Tensor, biases: Tensor, backend: str | None) -> None:
        self.gains, self.biases = gains, biases
        self.backend = ops.choose_backend(backend, gains.device, self.head_size)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> Tensor:
        """The cache is (pages, Hkv, page size, 2 × D), and the other tensors (rows, heads, D)."""
        if (step := attn_metadata) is None:  # a run that only measures memory, or compiles
            return output.zero_()
        k, v = kv_cache.chunk(2, dim=3)
        call = Call(
            _as_one_entry(query),
            k,
            v,
            step.plans[self.window],
            self.scale,
            self.gains,
            softcap=self.softcap,
            biases=self.biases,
            fresh=Fresh(_as_one_entry(key), _as_one_entry(value), step.columns),
            pages=step.pages,
            out=_as_one_entry(output),
        )
        ops.attend_paged(call, self.backend)
        return output


def _as_one_entry(x: Tensor) -> Tensor:
    (rows, heads, dim), (row_stride, head_stride, dim_stride) = x.shape, x.stride()
    return x.as_strided((1, heads, rows, dim), (0, head_stride, row_stride, dim_stride))


class Builder(backend.AttentionMetadataBuilder):
    """vLLM asks it what may be captured. `State` builds the metadata, from the requests."""

    _cudagraph_support = backend.AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)

    def build(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("tvai_mca's attention runs only in an engine from `engine_options`")


class Backend(backend.AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto"]

    get_name = staticmethod(lambda: AttentionBackendEnum.CUSTOM.name)
    get_impl_cls = staticmethod(lambda: Attention)
    get_builder_cls = staticmethod(lambda: Builder)
    supports_sliding_window = supports_mm_prefix = staticmethod(lambda: True)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [backend.MultipleOf(16)]


register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.Backend")

"""What this machine can run."""

import importlib.util

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_TRITON = importlib.util.find_spec("triton") is not None

needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs triton")
needs_interpreter = pytest.mark.skipif(
    DEVICE == "cuda" or not HAS_TRITON, reason="needs Triton's interpreter"
)
each_backend = pytest.mark.parametrize(
    "backend", ["torch", pytest.param("triton", marks=needs_triton)]
)
every_backend = pytest.mark.parametrize(
    "backend", ["reference", "torch", pytest.param("triton", marks=needs_triton)]
)
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"]
)

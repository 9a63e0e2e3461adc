"""`make test-vllm` starts real engines. Without a GPU, they run on a stand-in platform."""

import os
import sys
from pathlib import Path

import torch

# Every process stays on the loopback address, and reports nothing to anyone.
os.environ |= {"VLLM_HOST_IP": "127.0.0.1"}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TVAI_MCA_CACHE": os.devnull}

paths = [Path(__file__).parents[2]]
if not torch.cuda.is_available():
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    paths.append(Path(__file__).with_name("stand_in"))
    torch.set_num_threads(1)
sys.path += map(str, paths)
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
torch.backends.cudnn.allow_tf32 = False  # in the towers' convolutions

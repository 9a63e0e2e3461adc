"""Without a GPU, the kernels run in Triton's interpreter, with every access bounds-checked."""

import importlib.util
import os

import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is first imported
    if importlib.util.find_spec("triton"):
        from tests.support.bounds import check_bounds

        check_bounds()

torch.backends.cudnn.allow_tf32 = False  # in the towers' convolutions

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.register_profile("long", max_examples=1000, deadline=None)
settings.load_profile("quick")

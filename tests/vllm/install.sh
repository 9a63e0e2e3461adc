#!/usr/bin/env bash
# Make the environment of `make test-vllm` in the folder $1. vLLM pins torch, so it gets its own.
set -euo pipefail
.venv/bin/python -m venv "$1"
pip=("$1/bin/python" -m pip install --quiet)
if .venv/bin/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    exec "${pip[@]}" --editable '.[test,vllm]'
fi

# Without a GPU, borrow torch and the rest from .venv, and leave out what vLLM needs only for a GPU.
site='import sysconfig; print(sysconfig.get_path("purelib"))'
echo "import site; site.addsitedir('$(.venv/bin/python -c "$site")')" >"$("$1/bin/python" -c "$site")/base.pth"
requires='import sys, importlib.metadata as m; print(*m.requires(sys.argv[1]), sep="\n")'
"${pip[@]}" --no-deps --no-compile "$(.venv/bin/python -c "$requires" tvai-mca | sed -n 's/; extra == "vllm"//p')"
for_gpus='torch|PyNv|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafe|instanttensor|quack|tokenspeed|humming'
"$1/bin/python" -c "$requires" vllm | grep -vE "extra ==|^($for_gpus)" >"$1/requirements.txt"
"${pip[@]}" --no-compile --no-warn-conflicts --requirement "$1/requirements.txt"

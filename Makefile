# Each target makes .venv by itself. `make demo ARGS="photo.jpg --alpha 0.5"` passes options on.
PYTHON ?= python3
BIN := .venv/bin
COMPILATION := tests/kernels/test_compilation.py
FAMILIES := tests/models/test_families.py

.PHONY: demo test test-slow test-families test-compile test-vllm lint benchmark gpu-report

demo: .venv/cli
	$(BIN)/tvai-mca describe --preset smolvlm-256m $(ARGS)

test: .venv/test
	$(BIN)/python -m pytest -n 2 -m "not slow" --ignore=$(FAMILIES) --ignore=$(COMPILATION) $(ARGS)

test-slow: .venv/test
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

test-families: .venv/test
	$(BIN)/python -m pytest -n 2 $(FAMILIES) $(ARGS)

test-compile: .venv/test
	$(BIN)/python -m pytest -n 2 $(COMPILATION) $(ARGS)

test-vllm: .venv-vllm/ready
	.venv-vllm/bin/python -m pytest -n 2 --dist=loadfile --confcutdir=tests/vllm tests/vllm $(ARGS)

lint: .venv/test .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/cli
	$(BIN)/python -m benchmarks $(ARGS)

# This one installs nothing, so that it needs no network: it takes .venv if there is one.
gpu-report:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_report $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv-vllm/ready: .venv/test tests/vllm/install.sh
	tests/vllm/install.sh $(@D)
	touch $@

# A stamp for each installed extra.
.venv/cli .venv/test .venv/lint: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(@F)]"
	touch $@

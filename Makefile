PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each worker would otherwise start a thread, and a compiler, for every core.
PYTEST := VLNN_THREADS=2 OMP_NUM_THREADS=2 $(BIN)/python -m pytest -n auto --maxprocesses 16 --dist worksteal

HAS_DRIVER := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
# The tests compile and simulate the GPU's kernels even where there is no GPU.
HAS_CUDA_WHEELS := $(filter Linux,$(shell uname -s))
COMMA := ,
SIMULATED := tests/cuda tests/ops/test_conformance.py tests/ops/test_extreme_scales.py tests/ops/test_indexing.py tests/debug/trace/test_statistics.py tests/debug/capture/test_captures.py tests/dagnn/executor/test_speculation.py

.PHONY: demo test test-quick lint

demo: $(VENV)/.demo
	$(BIN)/vlnn demo

test: $(VENV)/.test
	$(PYTEST) -m "not large"
	$(BIN)/python -m pytest -m large
ifneq ($(HAS_CUDA_WHEELS),)
	NUMBA_ENABLE_CUDASIM=1 $(PYTEST) -m "not slow" -k "not cpu" $(SIMULATED)
endif

test-quick: $(VENV)/.test
	$(PYTEST) -m "not slow and not large"

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(HAS_DRIVER),[cuda])"
	touch $@

$(VENV)/.test: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test,lint,mpi,onnx,plot,port$(if $(HAS_CUDA_WHEELS),$(COMMA)cuda)]"
	touch $@

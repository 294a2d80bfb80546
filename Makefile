PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
GPU_EXTRAS ?= cuda,tensorrt
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint docs bench gpu-check

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/engram-deploy demo

# Each worker has one core. The idle threads of a larger pool would spin on the other's.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 ORT_INTRA_OP_NUM_THREADS=1 \
		$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python -m tools.api_reference

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

# For an environment that is already set up, run `python -m benchmarks.gpu_check` in it instead.
gpu-check: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable '.[$(GPU_EXTRAS)]' \
		|| echo "Could not install $(GPU_EXTRAS); the parts that need them will be skipped."
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

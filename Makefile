# Each target sets up its own environment. The first run downloads PyTorch.
PYTHON ?= python3
VENV ?= .venv
# Extra requirements, such as PINS='torch==2.11.0' for Triton 3.6.
PINS ?=
PYTEST = $(VENV)/bin/python -m pytest -n auto --maxprocesses 16 --dist worksteal
# The subset that `test-oldest` runs: what depends most on the versions of PyTorch, Triton and transformers.
OLDEST_TESTS = tests --ignore tests/bench --ignore tests/cli --ignore tests/kernels/test_configurations.py \
	-k 'not compile_matrix or sm_90'

# pip would spend minutes on bytecode for modules that are never imported. Python caches the rest on first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-compile test-newest-triton test-oldest test-subset lint bench

demo: $(VENV)/.ready
	$(VENV)/bin/tileweld demo

test: $(VENV)/.ready
	$(PYTEST) -m 'not compile_matrix'

# Compiles the kernels for six GPU architectures. It needs no GPU.
test-compile: $(VENV)/.ready
	$(PYTEST) -m compile_matrix

# Validates a new Triton on a GPU. Inductor works only with the Triton that PyTorch pins, so it is not used.
test-newest-triton: $(VENV)/.ready
	$(VENV)/bin/python -m pip install --upgrade --no-deps --target $(VENV)/newest-triton triton
	PYTHONPATH=$(abspath $(VENV))/newest-triton TILEWELD_TEST_BACKEND=aot_eager $(PYTEST) -m 'not compile_matrix'

# Triton 3.6 has no build for Python 3.15.
test-oldest:
	$(MAKE) test-subset PYTHON=python3.14 VENV=.venv-triton-3.6 \
		PINS='torch==2.11.0 torchvision==0.26.0 triton==3.6.0 transformers==5.17.0'

test-subset: $(VENV)/.ready
	$(PYTEST) $(OLDEST_TESTS)

lint: $(VENV)/.ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.ready
	$(VENV)/bin/python -m bench

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --no-compile --editable '.[test,lint]' $(PINS)
	touch $@

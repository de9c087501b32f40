# Each target first sets up $(VENV) if it has to. Pin versions with, say, `make test TORCH=torch==2.11.0`.
PYTHON ?= python3
VENV ?= .venv
TORCH ?=
TRITON ?=
MAX_WORKERS ?= 4
ARGS ?=

BIN := $(VENV)/bin
PINS := $(foreach pin,$(TORCH) $(TRITON),'$(pin)')
# The stamps are named after the pins, so that other pins install again.
STAMP := $(VENV)/.installed-$(firstword $(shell echo $(PINS) | cksum))

.PHONY: demo dev test test-graphed test-export test-huggingface survey sweep memcheck cross-compile lint bench
# Two installs into one environment must not overlap.
.NOTPARALLEL:

demo: $(STAMP)-base
	$(BIN)/python -m jagged $(if $(FILE),"$(FILE)")

dev: $(STAMP)-dev

test: $(STAMP)-dev
	$(BIN)/python -m pytest -n auto --maxprocesses $(MAX_WORKERS) --dist worksteal $(ARGS)

# Every sample of PyTorch's for operators and modules, or with ARGS=conv those of some. Writes docs/operators.md.
survey: $(STAMP)-dev
	$(BIN)/python -m tests.rules.survey $(ARGS)

# Every text architecture of transformers against each row alone, or with ARGS="llama t5" some.
sweep: $(STAMP)-dev
	$(BIN)/python -m tests.huggingface.sweep $(ARGS)

test-graphed: $(STAMP)-dev
	JAGGED_EVERY_CASE=1 $(BIN)/python -m pytest -n auto --maxprocesses $(MAX_WORKERS) tests/replay $(ARGS)

test-export: $(STAMP)-dev
	$(BIN)/python -m pytest -n auto --maxprocesses $(MAX_WORKERS) --hypothesis-profile=thorough tests/export $(ARGS)

# With TRL, sentence-transformers, bitsandbytes and Liger-Kernel, whose tests are otherwise skipped.
test-huggingface: $(STAMP)-dev
	$(BIN)/python -m pip install $(PINS) -e ".[dev,huggingface-tests]"
	$(BIN)/python -m pytest -n auto --maxprocesses $(MAX_WORKERS) tests/huggingface $(ARGS)

# Needs a GPU, and compute-sanitizer from the CUDA toolkit.
memcheck: $(STAMP)-dev
	$(BIN)/python -m tests.kernels.memcheck $(ARGS)

# Needs no GPU. Choose cards and samples with, say, ARGS="sm_89 gfx942:float32,wide".
cross-compile: $(STAMP)-dev
	$(BIN)/python -m tests.kernels.cross_compile $(ARGS)

lint: $(STAMP)-dev
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy

bench: $(STAMP)-base
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# The library does not need NumPy, but torch warns at import without it.
$(STAMP)-base: pyproject.toml | $(BIN)/pip
	rm -f $(VENV)/.installed-*
	$(BIN)/python -m pip install $(PINS) numpy -e .
	touch $@

$(STAMP)-dev: pyproject.toml | $(BIN)/pip
	rm -f $(VENV)/.installed-*
	$(BIN)/python -m pip install $(PINS) -e ".[dev]"
	touch $@ $(STAMP)-base

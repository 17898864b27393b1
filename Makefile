PYTHON ?= python$(shell cat .python-version)
RESULTS ?= results/local
SCALE ?= quick
BIN := .venv/bin

.PHONY: demo test lint reproduce bench bench-check bench-baseline microbench gpu install

demo: install  ## compare the mechanisms; downloads no model and no data
	$(BIN)/dpbench -m model=distilgpt2 mech=persample,ghost,full,lora,bitfit

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=worksteal --benchmark-disable

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reproduce: install  ## the experiments, and their report in RESULTS
	$(BIN)/dpbench reproduce scale=$(SCALE) results_dir=$(RESULTS)

bench: install  ## the grid of docs/performance.md
	$(BIN)/dpbench reproduce peers scale=standard results_dir=$(RESULTS)
	$(BIN)/dpbench leads $(RESULTS)

bench-check: install  ## fails if a mechanism's counted FLOPs or tensor bytes rose
	$(BIN)/python benchmarks/counts.py

bench-baseline: install  ## accepts the counts as they are
	$(BIN)/python benchmarks/counts.py --write

microbench: install  ## times clipping, noise, accounting and factorizations; ARGS go to pytest
	$(BIN)/pytest -q benchmarks $(ARGS)

gpu: install  ## the CUDA tests and a CUDA grid; needs no network once installed
	$(BIN)/pytest -q --noconftest tests/test_gpu.py tests/test_fused.py tests/test_cipher.py tests/test_clipping_bound.py
	$(BIN)/dpbench reproduce gpu scale=paper results_dir=$(RESULTS)
	$(BIN)/dpbench leads $(RESULTS)

install: .venv/installed

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export MLFLOW_DISABLE_TELEMETRY := true
# Else MLflow fetches a catalogue of prices from the internet.
export MLFLOW_MODEL_CATALOG_URI :=
# Installs skip compiling, to save time, so Python must be free to cache what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check quick lint test matrix matrix-smoke cpython switches bench live gpu

demo: .venv/demo-installed
	$(BIN)/python examples/demo.py

check: lint test

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: .venv/dev-installed
	$(BIN)/pytest -q -n 2 --dist worksteal --durations 15

# The tests that need no server, download or subprocess, less the slowest files.
quick: .venv/dev-installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

# The oldest and the newest supported libraries, each in its own environment. STACK=oldest or STACK=newest picks one.
matrix:
	$(PYTHON) -m tests.matrix $(STACK)

matrix-smoke:
	$(PYTHON) -m tests.matrix --smoke $(STACK)

# CPython's own tests of the modules that we wrap, with and without capture. CPYTHON names a Python that has them.
cpython: .venv/dev-installed
	CPYTHON=$(CPYTHON) $(BIN)/python -m tests.cpython $(ONLY)

# Every job of the corpus, with each kind of step that it uses switched off in turn. ONLY=NAME picks jobs.
switches: .venv/dev-installed
	$(BIN)/pytest -q tests/corpus/switched_off.py $(if $(ONLY),-k "$(ONLY)")

bench: .venv/dev-installed
	$(BIN)/python -m benchmarks $(ONLY) $(if $(SCALE),--scale $(SCALE))

live: .venv/dev-installed
	$(BIN)/tracebench demo --output results/demo --plots > /dev/null
	$(BIN)/python -m benchmarks.live results/live

gpu: .venv/dev-installed
	$(BIN)/python -c 'import torch; print(torch.cuda.get_device_name())'
	$(BIN)/pytest -q -m cuda tests/torch_adapter tests/corpus
	$(BIN)/tracebench gpu-run --plan gpu/plans/distilgpt2.json --device cuda --output build/gpu/evidence
	$(BIN)/tracebench gpu-analyze --evidence build/gpu/evidence --output build/gpu

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[demo]'
	touch $@

.venv/dev-installed: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[all,dev]'
	touch $@ .venv/demo-installed

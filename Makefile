PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo check lint test bench gpu

demo: .venv/demo-installed
	$(BIN)/python examples/demo.py build/demo

check: lint test

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: .venv/dev-installed
	$(BIN)/pytest -q -n 2 --dist worksteal

bench: .venv/dev-installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[bench]'
	$(BIN)/python -m benchmarks $(ONLY)

gpu: .venv/dev-installed
	$(BIN)/python -c 'import torch; print(torch.cuda.get_device_name())'
	$(BIN)/pytest -q -m cuda tests/torch_adapter
	$(BIN)/tracebench gpu-run --plan gpu/plans/distilgpt2.json --device cuda --output build/gpu/evidence
	$(BIN)/tracebench gpu-analyze --evidence build/gpu/evidence --output build/gpu

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet -c constraints.txt -e '.[mlflow,torch]'
	touch $@

.venv/dev-installed: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet -c constraints.txt -e '.[all,dev]'
	touch $@ .venv/demo-installed

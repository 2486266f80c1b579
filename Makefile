# `make demo` and `make test` set up .venv on first use.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-slow test-light test-lowest gpu-check lint install

demo: $(READY)
	$(BIN)/afield demo

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -n 2 -m "slow and not light"

# afield as it is deployed, in a fresh environment with no torch.
test-light: $(READY)
	$(PYTHON) -m venv --clear .venv/light
	.venv/light/bin/pip install --quiet ".[serve]"
	$(BIN)/pytest tests/test_light_install.py --light=.venv/light

# The tests against the lowest versions that pyproject.toml allows. TESTS narrows them.
test-lowest: $(READY)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip install --quiet --python .venv/lowest --resolution lowest-direct \
		--all-extras --requirements pyproject.toml --editable .
	.venv/lowest/bin/pytest -m "not slow" $(TESTS)

# It installs nothing, so that it needs no network: without .venv it uses $(PYTHON).
gpu-check:
	PYTHONPATH=src $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(DEVICE)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

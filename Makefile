PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
DEVELOPING := $(VENV)/.developing

# Each process that the demo or a test starts would otherwise compile all its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint lock bench chaos

demo: $(INSTALLED)
	$(BIN)/statelog demo

# Many tests wait for other processes, so three workers keep two cores busy.
test: $(DEVELOPING)
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(DEVELOPING)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Both take long: see docs/performance.md and docs/guarantees.md.
bench: $(DEVELOPING)
	@for name in $(or $(ONLY),sdk growth_sdk spike rules langgraph adapters worker pipeline traffic reads growth_reads contention integrity); do \
		echo "== $$name"; $(BIN)/python -m benchmarks.$$name || exit; done

chaos: $(DEVELOPING)
	$(BIN)/python -m tests.chaos.run $(or $(SEEDS),1 20)

# The lock pins versions for every platform, and names no download address.
lock: $(DEVELOPING)
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "statelog needs Python 3.11 or later: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[server]'
	@touch $@

$(DEVELOPING): pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --requirement requirements.lock --editable .
	@touch $@ $(INSTALLED)

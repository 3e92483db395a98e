PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
DEVELOPING := $(VENV)/.developing
BIOME := node_modules/.bin/biome

# Each process that the demo or a test starts would otherwise compile all its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo develop test lint format lock bench chaos

demo: $(INSTALLED)
	$(BIN)/statelog demo

develop: $(DEVELOPING)

# Many tests wait for other processes and for timeouts, so it takes several workers to keep two cores busy.
WORKERS ?= 4
test: $(DEVELOPING)
	$(BIN)/pytest -q -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(DEVELOPING) $(BIOME)
	$(BIOME) ci --error-on-warnings
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(DEVELOPING) $(BIOME)
	$(BIOME) check --write
	$(BIN)/ruff format .

# Both take long: see docs/reference/performance.md and docs/reference/guarantees.md.
bench: $(DEVELOPING)
	@for name in $(or $(ONLY),sdk growth_sdk spike loops rules langgraph adapters worker pipeline traffic guards reads growth_reads contention integrity search teams); do \
		echo "== $$name"; $(BIN)/python -m benchmarks.$$name || failed="$$failed $$name"; done; \
		[ -z "$$failed" ] || { echo "Did not finish:$$failed"; exit 1; }

chaos: $(DEVELOPING)
	$(BIN)/python -m tests.chaos.run $(or $(SEEDS),1 20)

# The lock pins versions for every platform, and names no download address.
lock: $(DEVELOPING)
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock

$(BIOME): package-lock.json
	npm ci --silent
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "statelog needs Python 3.11 or later: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[server]'
	@touch $@

# uv is far quicker than pip, but reads none of pip's settings. So pip does the work if one of them says where
# packages come from, and also if uv fails.
PIP_SOURCES := \.(index-url|extra-index-url|no-index|proxy)=
LOCKED := --requirement requirements.lock --editable .
$(DEVELOPING): pyproject.toml requirements.lock | $(BIN)/python
	{ ! $(BIN)/python -m pip config list | grep -Eq '$(PIP_SOURCES)' \
		&& $(BIN)/python -m pip install --quiet --constraint requirements.lock uv \
		&& $(BIN)/uv --system-certs --quiet pip install --python $(BIN)/python $(LOCKED); } \
		|| $(BIN)/python -m pip install --quiet --no-compile $(LOCKED)
	@touch $@ $(INSTALLED)

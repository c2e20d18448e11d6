PYTHON ?= python3
SEED ?= 0
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test lint format benchmark lock

setup: $(READY)

$(READY): pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit("ramet needs Python 3.11+" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable ".[test,benchmarks]"
	touch $@

demo: setup
	$(BIN)/ramet train sql-shop --seed $(SEED)

test: lint
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

benchmark: setup
	$(BIN)/python benchmarks/compare_trl.py

# Pin what .venv holds. A build's local tag, as in 2.13.0+cpu, differs by machine and is dropped.
lock:
	echo "# The versions that ramet is developed and tested with. Written by 'make lock'." > requirements.lock
	$(BIN)/python -m pip freeze --exclude-editable \
		| sed -E 's/\+[a-z0-9.]+$$//; /^(nvidia-|cuda-|triton)/d' >> requirements.lock

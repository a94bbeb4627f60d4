PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-slow lint benchmark

install: $(INSTALLED)
	@$(BIN)/lookonce models fetch

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/pytest

test-slow: install
	$(BIN)/pytest -m slow -rP --show-capture=stdout

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each peer gets an environment of its own, on top of ours. Ultralytics is AGPL, and only timed.
.venv/peers/%: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ --requirement benchmarks/requirements-$*.txt

benchmark: install .venv/peers/daft .venv/peers/ultralytics
	$(BIN)/python -m benchmarks $(PHOTOS) $(ONLY)

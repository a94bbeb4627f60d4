PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install downloads demo test test-slow lint benchmark

install: $(INSTALLED)
	@$(BIN)/lookonce models fetch

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

# All that `test-slow` and `benchmark` fetch, so that they can then run with no network.
downloads: install .venv/peers/daft .venv/peers/ultralytics
	$(BIN)/lookonce models fetch hf:facebook/detr-resnet-50
	$(BIN)/lookonce models fetch --find kangaroo

test: install
	$(BIN)/pytest

test-slow: install
	$(BIN)/pytest -m slow -rP --show-capture=stdout

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each peer gets an environment of its own, on top of ours. Ultralytics is AGPL: it only makes test
# files and is timed.
.venv/peers/%: benchmarks/requirements-%.txt $(INSTALLED)
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ --requirement $<

benchmark: install .venv/peers/daft .venv/peers/ultralytics
	$(BIN)/python -m benchmarks $(PHOTOS) $(ONLY)

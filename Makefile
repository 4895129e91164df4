# Each target makes its own environment, so a machine needs only Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint dist

demo: $(VENV)/plain
	$(BIN)/tensorkiln run examples/digits/digits.onnx --load-inputs examples/digits/digits.npz

test: $(VENV)/dev
	$(BIN)/pytest -q -m "not slow" -n auto --maxprocesses 4 --dist loadfile

test-slow: $(VENV)/dev
	$(BIN)/pytest -q -m slow

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dist: $(VENV)/dev
	$(BIN)/python -m build

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/plain: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

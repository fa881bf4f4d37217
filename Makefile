PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := $(wildcard *.py) codegen compiler driver ir runtime
EXAMPLE := examples/prelu_block.py

.PHONY: demo test lint benchmark clean

# Compiles an example, shows its fused kernel and checks it.
demo: $(VENV)/.package
	$(BIN)/ascforge compile $(EXAMPLE) -o build/demo --force
	$(BIN)/ascforge inspect $(EXAMPLE) --kernel 0
	$(BIN)/ascforge diff $(EXAMPLE)

# Each worker has a core to itself, so more BLAS threads would only fight over it.
# With worksteal a worker takes neighbouring tests, so that few fixtures are built twice.
# The bytecode is for the tests' many child processes, where Python is told to write none.
test: $(VENV)/.extra-test
	$(BIN)/python -m compileall -q $(SOURCES)
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal $(ARGS)

# mypy knows a package by its folder's name, so the sources are linked under one named ascforge.
lint: $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf .mypy_root && mkdir -p .mypy_root/ascforge
	ln -s $(addprefix ../../,$(SOURCES) py.typed) .mypy_root/ascforge
	$(BIN)/mypy

benchmark: $(VENV)/.extra-benchmark
	$(BIN)/python benchmarks/run.py $(ARGS)

clean:
	rm -rf .venv .mypy_root build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.extra-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@

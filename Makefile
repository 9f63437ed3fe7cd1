# Every target sets up .venv for itself. All that it needs is Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint format fuzz bench gpu clean

demo: .venv/core.stamp
	$(BIN)/python examples/transformer.py

test: .venv/libraries.stamp
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev.stamp
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

fuzz: .venv/dev.stamp
	$(BIN)/python -m fuzz $(ARGS)

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks $(ARGS)

gpu: .venv/dev.stamp
	$(BIN)/pip install --quiet --editable '.[cuda]' 'jax[cuda13]'
	$(BIN)/python -m benchmarks.gpu $(ARGS)

clean:
	rm -rf .venv build dist src/*.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/core.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/core.stamp

# Without their dependencies: executorch would bring torch and CUDA, and only its XNNPACK is used.
.venv/libraries.stamp: .venv/dev.stamp
	$(BIN)/pip install --quiet --no-deps --no-compile executorch==1.6.0 \
	  'onednn-cpu-gomp==2023.2.0; platform_machine == "x86_64"'
	touch $@

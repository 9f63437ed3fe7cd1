# Every target sets up .venv for itself. All that it needs is Python 3.11 or later.
PYTHON ?= python3
GPU_PYTHON ?= 3.12
BIN := .venv/bin
ARM := .venv/arm/usr/bin/python

.PHONY: demo test portable arm arm-runtime arm-kernels lint format fuzz bench gpu gpu-wheels clean

demo: .venv/core.stamp
	$(BIN)/python examples/transformer.py

test: .venv/libraries.stamp
	$(BIN)/python -m pytest -n 2 $(ARGS)

# The runtime's tests again, with only what macOS offers too.
portable: .venv/dev.stamp
	THUNKWRIGHT_SYSTEM=posix $(BIN)/python -m pytest -n 2 tests/runtime tests/jax/pjrt tests/jax/test_ffi.py \
	  tests/tools/test_export.py $(ARGS)

# A sample of the tests, on AArch64 under QEMU. It needs Debian's apt. `make -j2 arm` runs the halves side by side.
arm: arm-runtime arm-kernels

arm-runtime: .venv/arm.stamp
	$(ARM) -m pytest tests/runtime/test_threads.py tests/runtime/test_sleeping.py tests/jax/test_programs.py \
	  tests/backends/cpu/test_arm_products.py -k 'not during_a_compile and not gets_the_instructions'
	QEMU_CPU=max,pauth=off,sve256=on $(ARM) -m fuzz --count 40 --mutants 0 --skip passes --guard-pages

arm-kernels: .venv/arm.stamp
	$(ARM) -m pytest --one-in 8 tests/backends/cpu tests/codegen tests/custom_calls/test_own_linalg.py \
	  tests/runtime/devices/test_collectives.py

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

# For a machine with no network. With this folder, `make gpu` uses that machine's own Python and packages.
gpu-wheels: | $(BIN)/pip
	$(BIN)/python -m benchmarks.gpu --pack $(GPU_PYTHON)

ifeq ($(wildcard gpu-wheels),)
gpu: .venv/dev.stamp
	$(BIN)/pip install --quiet --editable '.[cuda,cub,nccl]' 'jax[cuda13]'
	$(BIN)/python -m benchmarks.gpu $(ARGS)
else
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)
endif

clean:
	rm -rf .venv gpu-wheels build dist src/*.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/core.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/core.stamp

.venv/arm.stamp: pyproject.toml .ci/install-arm | $(BIN)/pip
	PYTHON=$(BIN)/python .ci/install-arm .venv/arm
	touch $@

# Without their dependencies: executorch would bring torch and CUDA, and only its XNNPACK is used.
.venv/libraries.stamp: .venv/dev.stamp
	$(BIN)/pip install --quiet --no-deps --no-compile executorch==1.6.0 \
	  'onednn-cpu-gomp==2023.2.0; platform_machine == "x86_64"'
	touch $@

# Each target sets up .venv first, installing only what it needs.

# The versions in constraints.txt need one of these. The package itself takes 3.10 to 3.14.
PYTHON ?= $(firstword $(foreach python,python3 python3.11 python3.12,$(shell \
	$(python) -c 'import sys; assert (3, 11) <= sys.version_info < (3, 13); print("$(python)")' 2>/dev/null)) python3)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Some packages ship files that are not valid Python, and never import them.
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x '/(tests?|testing)/' .venv/lib || true
TRITON := triton==3.6.0
ENVS_PYTHON ?= python3.10

# pip byte-compiles on one core, so COMPILE does it afterwards on all of them.
export PIP_COMPILE := 0
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: train test lint docs setup recipes bench bench-data
.NOTPARALLEL:

train: .venv/.setup
	$(BIN)/puffer-ext train puffer_breakout --config configs/quickstart.ini $(ARGS)

test: lint
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.docs
	$(BIN)/python .ci/site_pages.py
	$(BIN)/zensical build --strict --clean
	@echo "Open build/site/index.html"

setup: .venv/.setup

# These libraries need JAX or gymnasium 1, so they get an environment of their own. d3rlpy and
# imitation each pin another gymnasium, so the tests run them in two more.
recipes: build/recipes/.installed build/d3rlpy/.installed build/imitation/.installed
	build/recipes/bin/python -m pytest tests/heavy $(ARGS)

build/recipes/.installed: pyproject.toml Makefile
	$(PYTHON) -m venv build/recipes
	build/recipes/bin/python -m pip install --quiet $(shell grep '^torch==' constraints.txt) \
		--editable '.[extra]' hypothesis pytest rl_zoo3 sbx-rl rsl-rl-lib skrl tianshou 'minari>=0.5.4' h5py
	@touch $@

build/d3rlpy/.installed build/imitation/.installed: build/%/.installed: pyproject.toml Makefile
	$(PYTHON) -m venv build/$*
	build/$*/bin/python -m pip install --quiet $(shell grep '^torch==' constraints.txt) --editable . $*
	@touch $@

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-data: build/envs/.installed build/demos/.installed
	build/envs/bin/python benchmarks/other_envs.py build/bench-data
	build/demos/bin/python benchmarks/demonstrations.py build/bench-data

build/demos/.installed: benchmarks/demonstrations.txt
	$(PYTHON) -m venv build/demos
	build/demos/bin/python -m pip install --quiet --no-deps --requirement $<
	@touch $@

build/envs/.installed: benchmarks/other_envs.txt
	$(ENVS_PYTHON) -m venv build/envs
	build/envs/bin/python -m pip install --quiet --no-deps --requirement $<
	@touch $@

.venv/.base: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing torch and puffer-ext (a minute or two)"
	$(INSTALL) --editable .
	@$(COMPILE)
	@touch $@

.venv/.setup: .venv/.base
	$(BIN)/puffer-ext setup --constraint constraints.txt
	@$(COMPILE)
	$(BIN)/puffer-ext link
	@touch $@

.venv/.dev: .venv/.setup
	$(BIN)/python -m pip show --quiet triton 2>/dev/null || $(INSTALL) $(TRITON)
	$(INSTALL) --editable '.[dev]'
	cd .ci && ../$(BIN)/python torchrl_extension.py
	@$(COMPILE)
	@touch $@

.venv/.docs: .venv/.base
	$(INSTALL) --editable '.[docs]'
	@touch $@

.venv/.bench: .venv/.setup
	$(INSTALL) --editable '.[bench]'
	@$(COMPILE)
	@touch $@

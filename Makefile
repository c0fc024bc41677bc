PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
NATIVE := $(shell find asyncrl -name '*.pyx' -o -name '*.pxd' -o -name '*.h')

.PHONY: run check test test-gpu lint bench bench-learn bench-scores bench-games bench-atari bench-gpu docs soak dist-check clean

run: $(VENV)/built
	$(BIN)/asyncrl run CartPole-v1 --target-return 475

# For the inner loop: lint, types, and the tests that start no training.
check: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m quick

test: $(VENV)/built $(VENV)/with-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-gpu: $(VENV)/built $(VENV)/with-dev
	$(BIN)/pytest -m gpu

lint: $(VENV)/built $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# ONLY="sampling ring" chooses among a target's benchmarks.
bench bench-learn bench-atari bench-gpu: $(VENV)/built $(VENV)/peers
	$(BIN)/python -m bench $@ $(ONLY)

# Writes the pages that come from the code: the settings, the presets and the API reference.
docs: $(VENV)/built
	$(BIN)/python docs/generate.py

bench-scores: $(VENV)/built $(VENV)/peers
	MUJOCO_GL=off $(BIN)/python -m bench.scores $(foreach name,$(ONLY),'$(name)')

bench-games: $(VENV)/built $(VENV)/peers
	$(BIN)/python -m bench.games $(ONLY)

soak: $(VENV)/built
	$(BIN)/python -m bench.soak

dist-check: $(VENV)/built $(VENV)/with-dev
	bash .ci/dist-check $(BIN)/python

clean:
	rm -rf build dist *.egg-info $(VENV)/built
	find asyncrl -name '*.so' -delete

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: pyproject.toml setup.py constraints.txt $(NATIVE) | $(BIN)/pip
	$(PIP) --editable .
	touch $@

# An extra's packages, read from pyproject.toml, so that adding them does not compile again.
$(VENV)/with-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) $$($(BIN)/python -c "import tomllib; extras = tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']; print(*extras['$*'])")
	touch $@

# A peer that will not install is reported as missing. pufferlib-core pins an old numpy that it does not need.
$(VENV)/peers: $(VENV)/with-dev
	-$(MAKE) $(VENV)/with-bench
	-$(PIP) --no-deps pufferlib-core
	touch $@

bench bench-atari: $(VENV)/sample-factory
bench bench-learn: $(VENV)/fastest
$(VENV)/sample-factory $(VENV)/fastest:
	-bash bench/peers/install-$(@F) $(PYTHON) $@

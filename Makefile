# Each target makes .venv first, with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
FOR_VERSIONS := --editable . pytest cloudpickle scikit-learn torchdata "jsonargparse[signatures]" tomli
SELECTION := -m pytest @tests/versions/selection.txt $(ARGS)

.PHONY: demo test test-slow test-all test-versions test-projects lint install dev

demo: install ## Train a small GPT, or go on with it. Overrides, as in ARGS="data.path=my.txt", start a new run.
	$(BIN)/lightning-coll $(or $(ARGS),hydra.run.dir=outputs/demo)

test: dev ## Run the tests, on up to four cores. Pass pytest's arguments as ARGS="tests/cli".
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: dev ## Run the tests that start many interpreters, or train for long.
	$(PYTEST) -m slow $(ARGS)

test-all: dev ## Run both kinds.
	$(PYTEST) $(ARGS)

test-versions: ## Run tests/versions/selection.txt on the oldest and the newest libraries. ARGS adds tests.
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --constraint tests/versions/oldest.txt $(FOR_VERSIONS)
	.venv-oldest/bin/python $(SELECTION)
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --upgrade --upgrade-strategy eager $(FOR_VERSIONS)
	.venv-newest/bin/python $(SELECTION)

test-projects: ## Train darts, neuralforecast and scvi-tools on two ranks, in a venv of their own.
	$(MAKE) dev VENV=.venv-projects
	.venv-projects/bin/python -m pip install --constraint constraints.txt --requirement tests/projects/requirements.txt
	TESTS_PROJECTS=1 .venv-projects/bin/python -m pytest tests/projects $(ARGS)

lint: dev ## Check style, types and layers.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed
dev: $(VENV)/.installed-dev

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $@ $(VENV)/.installed

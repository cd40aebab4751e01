PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet
# The oldest versions that pyproject.toml allows.
OLDEST := 'openai==1.109.*' 'opentelemetry-sdk==1.39.*' 'wrapt==1.17.*'
# The newest release on conda-forge. To use another: make test-newest NEWEST_PYTHON=/path/to/python
NEWEST_PYTHON ?= .venv-newest-python/bin/python
SLOW_SUITES := --ignore tests/browser --ignore tests/dashboards --ignore tests/deployment --ignore tests/frameworks --ignore tests/package --ignore tests/services
# A third worker keeps two cores busy, since many tests wait for another process.
WORKERS ?= $(shell echo $$(($$(getconf _NPROCESSORS_ONLN) + 1)))
CORE_TESTS := -n $(WORKERS) --dist worksteal $(SLOW_SUITES)
# These read text and stored journals, whichever versions of the libraries are installed.
SAME_ON_ANY_LIBRARY := --ignore tests/grammar --ignore tests/journal --ignore tests/review --ignore tests/text

.PHONY: setup demo test lint test-oldest test-newest test-package test-frameworks test-deployment test-browser test-dashboards test-services snapshots dashboards bench

demo: .venv/package
	@$(BIN)/python examples/support_agent.py

# Installs everything that goes into .venv, so that the other targets can then run side by side.
setup: $(addprefix .venv/group-,test lint package deployment browser services)

test: .venv/group-test
	$(BIN)/pytest $(CORE_TESTS)

lint: .venv/group-test .venv/group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-oldest: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(INSTALL) --python .venv-oldest --editable . --group test $(OLDEST)
	.venv-oldest/bin/pytest $(CORE_TESTS) $(SAME_ON_ANY_LIBRARY)

test-newest: $(BIN)/uv $(NEWEST_PYTHON)
	$(BIN)/uv venv --quiet --clear --python $(NEWEST_PYTHON) .venv-newest
	$(INSTALL) --python .venv-newest --editable . --group test
	.venv-newest/bin/pytest $(CORE_TESTS)

test-package: .venv/group-package
	$(BIN)/pytest tests/package

test-frameworks: .venv/group-test
	bash tests/frameworks/run

test-deployment: .venv/group-deployment
	$(BIN)/pytest tests/deployment

test-browser: .venv/group-browser
	$(BIN)/pytest tests/browser

test-dashboards: .venv/group-test tests/dashboards/node_modules
	$(BIN)/pytest tests/dashboards

test-services: .venv/group-services
	bash tests/services/run

# Rewrites tests/loop/snapshots from what the code does now. Read the diff before you commit it.
snapshots: .venv/group-test
	UPDATE_SNAPSHOTS=1 $(BIN)/pytest tests/loop/test_snapshots.py

dashboards: .venv/group-test
	$(BIN)/python grafana/generate.py

# Every benchmark runs, and the target fails if any missed a target.
bench: .venv/group-test
	@status=0; for name in call_path overhead growth stalls transports small_costs import_time soak journal redaction profiler; do $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "turnspan needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Setting up .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --disable-pip-version-check uv

tests/dashboards/node_modules: tests/dashboards/package.json
	@npm install --loglevel=error --no-audit --no-fund --no-package-lock --ignore-scripts --prefix $(@D)
	@touch $@

.venv-newest-python/bin/python:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-newest-python" --channel conda-forge python

.venv/package: pyproject.toml | $(BIN)/uv
	@$(INSTALL) --python .venv --editable .
	@touch $@

.venv/group-%: .venv/package
	@$(INSTALL) --python .venv --editable . --group $*
	@touch $@

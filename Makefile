PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

.PHONY: run test lint test-e2e test-offline test-slow check-python

# The shell does not expand the ~ in IMAGES=~/photos; bfal does.
run: check-python .venv/has-bfal
	@exec $(BIN)/bfal up $(if $(IMAGES),"$$IMAGES") $(ARGS)

test: lint
	$(BIN)/pytest $(ARGS)

lint: check-python .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The two halves of the tests. They share no server, so .ci/run runs them in parallel.
test-e2e: check-python .venv/has-test
	$(BIN)/pytest tests/e2e $(ARGS)

test-offline: check-python .venv/has-test
	$(BIN)/pytest --ignore tests/e2e $(ARGS)

# Fresh installations, old Label Studio versions, PostgreSQL and more: see docs/contributing.md.
test-slow: check-python .venv/has-test
	$(BIN)/pytest tests/slow --timeout 0 $(ARGS)

# If .venv exists, its Python is checked instead of PYTHON.
VERSION_CHECK := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")'
REQUIREMENT := bfal needs Python $(PYTHON_VERSION)
EXAMPLE := make $(or $(MAKECMDGOALS),run) PYTHON=/path/to/python$(PYTHON_VERSION)
check-python:
	@if [ -d .venv ]; then $(BIN)/python $(VERSION_CHECK) 2>/dev/null || { \
	  echo "$(REQUIREMENT), but .venv has another: rm -r .venv, and try again" >&2; exit 1; }; \
	else $(PYTHON) $(VERSION_CHECK) 2>/dev/null || { \
	  echo "$(REQUIREMENT), which $(PYTHON) is not: install it, or run $(EXAMPLE)" >&2; exit 1; }; fi

# uv is a dependency of bfal anyway, and installs the others faster than pip.
$(BIN)/uv: | check-python
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install uv

INSTALL := $(BIN)/uv pip install --python $(BIN)/python --editable

.venv/has-bfal: pyproject.toml | $(BIN)/uv
	$(INSTALL) .
	touch $@

.venv/has-test: pyproject.toml | $(BIN)/uv
	$(INSTALL) ".[dask,test]"
	touch $@ .venv/has-bfal

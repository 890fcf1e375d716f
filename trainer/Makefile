# The trainer has a separate virtual environment, so that a robot installs none of its dependencies.
PYTHON ?= python3
VENV := ../.venv-train
BIN := $(VENV)/bin

# Packages are installed without bytecode. Unless Python may cache it, every test subprocess recompiles torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: check setup types test lock

check: types test

setup: $(VENV)/.ready

$(VENV)/.ready: requirements.lock pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --no-deps --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .. --editable .
	touch $@

types: setup
	$(BIN)/mypy

test: setup
	$(BIN)/pytest

# Run after changing pyproject.toml or ../requirements.txt. Pinned versions are kept where possible.
lock:
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.10 --no-emit-package insitu-ros \
		--no-header --no-annotate --quiet --output-file requirements.lock

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS ?= test

.PHONY: setup demo test lint clean

setup: $(VENV)/installed-$(EXTRAS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Editing a kernel or a header builds the extension again.
$(VENV)/installed-%: pyproject.toml setup.py $(wildcard kernels/*.h kernels/cpu/*) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

demo: setup
	rm -rf demo
	$(BIN)/python -m qem_dask simulate demo
	$(BIN)/python -m qem_dask convert demo/standard_master.h5 --verify
	$(BIN)/python -m qem_dask preview demo/standard.qem --out demo/preview.png

test: setup
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build demo *.egg-info qem_dask/*.so

.PRECIOUS: $(VENV)/installed-%

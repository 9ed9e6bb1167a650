PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS ?= test
RUNNERS := hypothesis pytest pytest-timeout pytest-xdist
WHEELS ?= manylinux_2_17_x86_64 manylinux_2_17_aarch64 macosx_11_0_arm64 macosx_11_0_x86_64 win_amd64
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
# The tests start hundreds of processes, and none should compile the modules anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-slow test-hosts test-lowest interop lint wheels test-windows test-arm64 clean

setup: $(VENV)/installed-$(EXTRAS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Editing a kernel or a header builds the extension again.
$(VENV)/installed-%: pyproject.toml setup.py $(wildcard kernels/*.h kernels/cpu/*) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

# Without the package itself, since Zig compiles the extension for each wheel.
$(VENV)/installed-wheels: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python --requirements pyproject.toml --extra wheels
	touch $@

demo: setup
	rm -rf demo
	$(BIN)/python -m qem_dask simulate demo
	$(BIN)/python -m qem_dask convert demo/standard_master.h5 --verify
	$(BIN)/python -m qem_dask preview demo/standard.qem --out demo/preview.png

test: setup
	$(BIN)/python $(PYTEST) -m 'not slow'

test-slow: setup
	$(BIN)/python $(PYTEST) -m slow

# A cluster of network namespaces, inside one that is connected to nothing. It needs Linux, and `ip`.
test-hosts: setup
	QEM_DASK_IN_PRIVATE_NETWORK=1 unshare --map-root-user --net $(BIN)/python -m pytest tests/execution/test_hosts.py

# A quick part of the suite, with each dependency at the lowest version that pyproject.toml allows.
test-lowest: $(VENV)/lowest/installed
	$(VENV)/lowest/bin/python $(PYTEST) -k 'not boxed and not cuda and not webgpu' \
		tests/cli/test_cli.py tests/sources/test_source_storage.py tests/metadata/test_dataset_yaml.py \
		tests/format/test_frozen.py \
		tests/execution/test_cluster.py::test_three_workers_share_the_work_and_write_the_same_body \
		tests/execution/test_cluster.py::test_the_plain_graphs_chain_on_the_cluster

$(VENV)/lowest/installed: pyproject.toml $(wildcard kernels/*.h kernels/cpu/*)
	$(PYTHON) -m venv $(@D)
	$(PYTHON) .ci/lowest_versions.py > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint $(@D)/constraints.txt --editable . $(RUNNERS)
	touch $@

# py4DSTEM needs NumPy 1. It and pyxem need Zarr 2, and xarray's own reader needs Zarr 3.
interop: $(VENV)/interop-py4dstem/installed $(VENV)/interop-hyperspy/installed | setup
	$(BIN)/python -m pytest tests/api/test_interop.py -k xarray
	for environment in $(^D); do \
		$$environment/bin/python -m pytest tests/api/test_interop.py tests/exports tests/sources/test_merlin_raw.py \
			'tests/project/test_docs.py::test_examples_run[python.md]' || exit; \
	done

$(VENV)/interop-py4dstem/installed: PEERS = py4DSTEM 'numpy<2' 'zarr<3'
$(VENV)/interop-hyperspy/installed: PEERS = hyperspy pyxem libertem
$(VENV)/interop-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.[test]' $(PEERS)
	touch $@

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Each is built from a fresh source package, so that nothing is left over from another system's.
wheels: $(VENV)/installed-wheels
	rm -rf dist
	for tag in $(WHEELS); do QEM_DASK_WHEEL=$$tag $(BIN)/python -m build --no-isolation || exit; done

# The tests' files lie on a drive, in a folder with a space and an accent.
test-windows: WHEEL = win_amd64
test-windows: TESTS ?= tests
test-windows: OPTIONS = --basetemp 'C:\Données du microscope'
# Emulation is slow, so these are the tests that reach the kernels most directly.
test-arm64: WHEEL = manylinux_2_17_aarch64
test-arm64: TESTS ?= -m 'not slow' tests/backends/test_backends.py tests/codecs tests/format/test_frozen.py tests/conversion/test_convert.py
test-windows test-arm64: test-%: $(VENV)/%/installed
	$(MAKE) wheels WHEELS=$(WHEEL)
	.ci/test-wheel $(abspath $(<D))/python/bin/emulated dist/*$(WHEEL).whl $(PYTEST) $(OPTIONS) $(TESTS)

$(VENV)/windows/installed: $(wildcard .ci/windows/*)
$(VENV)/arm64/installed: $(wildcard .ci/arm64/*)
$(VENV)/windows/installed $(VENV)/arm64/installed: $(VENV)/%/installed: pyproject.toml | $(VENV)/installed-wheels
	rm -rf $(@D)
	PATH="$(abspath $(BIN)):$$PATH" .ci/$*/install $(abspath $(@D))
	touch $@

clean:
	rm -rf $(VENV) build dist demo *.egg-info qem_dask/*.so

.PRECIOUS: $(VENV)/installed-%

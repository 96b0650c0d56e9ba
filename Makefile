# onnxruntime has no build for Python 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/.ready
ENGINE ?= $(if $(shell command -v buildah),buildah,docker)
BASE ?= python:$(shell cat .python-version)-slim

.PHONY: setup demo serve test test-slow test-unit gpu-check lint images openapi lock

setup: $(READY)

$(READY): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable . --group dev
	touch $@

demo: $(READY)
	$(BIN)/python -m examples.demo

serve: $(READY)
	$(BIN)/swishpress serve

# Two xdist workers with one thread each, because the tests' models are too small to use a second thread.
# The tests start dozens of processes. Without compileall, each compiles the source if PYTHONDONTWRITEBYTECODE is set.
test: $(READY)
	$(BIN)/python -m compileall -q swishpress service worker bench
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# Clusters, faults, large and published models, the simulated device and statistical simulations. CI runs them too.
test-slow: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

# The quick tests. They start no service, broker or browser.
test-unit: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile tests/unit

# The GPU tests and benchmarks, in one table. It downloads nothing, and stops within eight minutes.
gpu-check: $(READY)
	$(BIN)/python -m bench.gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the three images, and runs a job through two of them. Requires the same servers as the cluster tests.
images: $(READY)
	$(BIN)/python -m bench.images $(ENGINE) $(BASE)

openapi: $(READY)
	$(BIN)/python -m swishpress_service.spec > openapi/openapi.json

# Pins the installed versions. A local label such as +cpu names a build, not a version.
lock:
	$(BIN)/pip freeze --all --exclude-editable --exclude setuptools | sed 's/+.*//' > constraints.txt

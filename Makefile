# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python -m
SOURCES := $(shell find custom_ops -type f)

# The install skips compiling every module, so those in use must be cached on first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo live-demo retrieval-demo cluster-demo puma-demo puma-transformer
.PHONY: test test-all lint docs benchmark matrix wheel

demo: $(VENV)/.installed
	$(RUN) examples.movielens

live-demo: $(VENV)/.installed
	$(RUN) examples.live_movielens

retrieval-demo: $(VENV)/.installed
	$(RUN) examples.two_tower $(if $(DATA),--data "$(DATA)")

cluster-demo: $(VENV)/.installed
	$(RUN) examples.cluster_ranking

puma-demo: $(VENV)/.installed
	$(RUN) examples.puma_fashion_mnist

puma-transformer: $(VENV)/.installed
	$(RUN) benchmarks.environments hub
	.envs/hub/bin/python -m examples.puma_transformer

test: $(VENV)/.installed
	$(RUN) pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not (slow or medium)"

test-all: $(VENV)/.installed
	$(RUN) benchmarks.environments addons 2.16 2.21
	.ci/test-all $(VENV)

lint: $(VENV)/.installed
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

docs: $(VENV)/.installed
	$(RUN) docs.reference

benchmark: $(VENV)/.installed
	$(RUN) benchmarks

matrix: $(VENV)/.installed
	$(RUN) benchmarks matrix

# TensorFlow brings its own library. auditwheel calls patchelf.
wheel: $(VENV)/.installed
	TF_SPARSE_OPTIM_NATIVE=1 $(RUN) build --no-isolation --outdir build/wheel
	PATH="$(abspath $(VENV))/bin:$$PATH" $(RUN) auditwheel repair \
		--exclude libtensorflow_framework.so.2 --wheel-dir dist build/wheel/*.whl
	rm -r build/wheel

$(VENV)/.installed: pyproject.toml setup.py $(SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(RUN) pip install --no-compile --editable ".[dev,legacy]"
	touch $@

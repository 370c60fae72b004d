PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PACKAGES := tracer kernels engine probes exporters cli

.PHONY: test lint

test: $(READY)
	$(BIN)/pytest

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# mypy cannot follow setuptools' package-dir mapping, so it is shown one made of links.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .cache/mypy-path/tokensan
	for package in $(PACKAGES); do ln -sfn ../../../$$package .cache/mypy-path/tokensan/$$package; done
	MYPYPATH=.cache/mypy-path $(BIN)/mypy -p tokensan
	$(BIN)/python scripts/check_imports.py

# The official vLLM wheels on the CPU: see docs/vllm-rigs.md.
.PHONY: test-vllm demo-vllm

test-vllm: $(READY)
	$(PYTHON) -m tests.real_vllm.build
	$(BIN)/pytest tests/real_vllm

demo-vllm:
	$(PYTHON) -m tests.real_vllm.build 0.17.1
	.rigs/0.17.1/bin/python -m tests.real_vllm.demo

# A real Jaeger, Chromium and promtool: see docs/jaeger.md.
.PHONY: test-jaeger

test-jaeger: $(READY)
	sh tests/jaeger/install.sh
	$(BIN)/pip install --quiet playwright
	$(BIN)/pytest tests/jaeger

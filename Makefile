PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
LINKS := .cache/links
IN_PARALLEL ?= --numprocesses 2 --dist loadscope
PACKAGES := tracer kernels engine probes exporters cli

.PHONY: test lint

test: $(READY)
	$(BIN)/pytest $(IN_PARALLEL)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# setuptools' package-dir mapping as links, for mypy and for running with no install.
$(LINKS):
	mkdir -p $@/tokensan
	for package in $(PACKAGES); do ln -sfn ../../../$$package $@/tokensan/$$package; done

lint: $(READY) $(LINKS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=$(LINKS) $(BIN)/mypy -p tokensan
	$(BIN)/python scripts/check_imports.py

# The official vLLM wheels on the CPU: see docs/vllm-rigs.md.
.PHONY: test-vllm demo-vllm

test-vllm: $(READY)
	$(PYTHON) -m tests.real_vllm.build
	$(BIN)/pytest $(IN_PARALLEL) tests/real_vllm

demo-vllm:
	$(PYTHON) -m tests.real_vllm.build 0.17.1
	.rigs/0.17.1/bin/python -m tests.real_vllm.demo

# A real Jaeger, Chromium and promtool: see docs/jaeger.md.
.PHONY: test-jaeger

test-jaeger: $(READY)
	sh tests/jaeger/install.sh
	$(BIN)/pip install --quiet playwright
	$(BIN)/pytest tests/jaeger

# Speed is only ever measured here, never in a test: see docs/performance.md.
.PHONY: bench test-gpu bench-gpu

bench: $(READY)
	$(BIN)/python -m benchmarks.sites
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.decode
	$(PYTHON) -m tests.real_vllm.build 0.17.1
	$(BIN)/python -m benchmarks.decode --rig 0.17.1 --rounds 6

# These install nothing, as a GPU host may have no network: they run the checkout with the
# packages that GPU_PYTHON already has.
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
FROM_CHECKOUT := PYTHONPATH=$(abspath $(LINKS)) $(GPU_PYTHON)

test-gpu: $(LINKS)
	$(FROM_CHECKOUT) -m pytest tests/gpu $$($(GPU_PYTHON) -c \
		'import torch; print("tests/kernels tests/probes/test_guard.py" * torch.cuda.is_available())')

bench-gpu: $(LINKS)
	$(FROM_CHECKOUT) -m benchmarks.sites --device cuda
	$(FROM_CHECKOUT) -m benchmarks.decode --device cuda

# The built-in engine: see docs/engine.md.
.PHONY: demo bench-engine

demo: $(READY)
	$(BIN)/tokensan demo

bench-engine: $(READY)
	$(BIN)/python -m benchmarks.engine_speed

# Every known kind of fault, and a long mixed run: see docs/faults.md.
.PHONY: faults soak
SOAK_REQUESTS ?= 2000

faults: $(READY)
	$(PYTHON) -m tests.real_vllm.build 0.17.1 0.35.0
	$(BIN)/python -m tests.faults

soak: $(READY)
	SOAK_REQUESTS=$(SOAK_REQUESTS) $(BIN)/pytest tests/soak -rP

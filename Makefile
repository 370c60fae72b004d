PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
LINKS := .cache/links
IN_PARALLEL ?= --numprocesses 2 --dist loadscope
PACKAGES := tracer kernels engine probes exporters cli

.PHONY: test lint

test: $(READY)
	$(BIN)/pytest $(IN_PARALLEL) -m 'not wide'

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
	PYTHONPATH=$(LINKS) $(BIN)/lint-imports --no-cache --no-logo

# The official vLLM wheels on the CPU: see docs/vllm-rigs.md.
.PHONY: test-vllm test-wide test-newest demo-vllm

DIFFERENTIAL := tests/real_vllm/test_differential.py -m 'not wide' --dist load

test-vllm: $(READY)
	$(PYTHON) -m tests.support.rigs 0.17.1 0.36.0
	$(BIN)/pytest $(IN_PARALLEL) tests/real_vllm -m 'not wide'

test-wide: jaeger-tools
	$(PYTHON) -m tests.support.rigs
	$(BIN)/pytest $(IN_PARALLEL) $(wildcard tests/*/ tests/test_*.py) -m wide
	NEWEST_RIG=0.35.0 $(BIN)/pytest $(IN_PARALLEL) $(DIFFERENTIAL) -k 'not 0.17.1 and not offloading'

test-newest: $(READY)
	$(PYTHON) -m tests.support.rigs newest
	NEWEST_RIG=newest $(BIN)/pytest $(IN_PARALLEL) $(DIFFERENTIAL) -k 'not 0.17.1'

demo-vllm:
	$(PYTHON) -m tests.support.rigs 0.17.1
	.rigs/0.17.1/bin/python -m tests.real_vllm.demo

# The official SGLang wheel on the CPU: see docs/sglang.md.
.PHONY: test-sglang

test-sglang: jaeger-tools
	$(PYTHON) -m tests.support.rigs sglang
	$(BIN)/pytest $(IN_PARALLEL) tests/real_sglang -m 'not wide'

# A real Jaeger, Chromium and promtool: see docs/jaeger.md.
.PHONY: jaeger-tools test-jaeger

jaeger-tools: $(READY)
	sh tests/jaeger/install.sh
	$(BIN)/pip install --quiet playwright

test-jaeger: jaeger-tools
	$(BIN)/pytest tests/jaeger

# Speed is only ever measured here, never in a test: see docs/performance.md.
.PHONY: bench

bench: $(READY)
	$(BIN)/python -m benchmarks.sites
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.decode
	$(BIN)/python -m benchmarks.programs
	$(BIN)/python -m benchmarks.nan
	$(BIN)/python -m benchmarks.audit
	$(PYTHON) -m tests.support.rigs 0.17.1 0.36.0
	$(BIN)/python -m benchmarks.host_time
	$(BIN)/python -m benchmarks.weights

# A GPU host may have no network, so its two targets install nothing. It needs torch, triton,
# transformers and pytest. `make gpu-wheels`, run beforehand anywhere, puts the rest in the checkout.
.PHONY: gpu-wheels test-gpu bench-gpu
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
GPU_PYTHON_VERSION ?= 3.12
GPU_MACHINE ?= x86_64
GPU_PACKAGES := cachetools charset-normalizer click hypothesis llguidance msgspec psutil pydantic structlog xopen
# DEVICE=cpu rehearses both targets on a host that has no GPU.
DEVICE ?= cuda
WHEELS = .whl/$(shell $(GPU_PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
FROM_CHECKOUT = PYTHONPATH=$(abspath $(LINKS)):$${PYTHONPATH:+$$PYTHONPATH:}$(abspath $(WHEELS)) \
	$(GPU_PYTHON)
HAS_DEVICE = $(filter True,$(shell $(GPU_PYTHON) -c 'import torch; print(torch.$(DEVICE).is_available())'))
DEVICE_TESTS := tests/probes/test_guard.py tests/probes/test_device_path.py \
	tests/kernels/test_guard_kernels.py tests/kernels/test_sampling.py

gpu-wheels:
	rm -rf .whl/$(GPU_PYTHON_VERSION)
	$(PYTHON) -m pip install --quiet --no-compile --no-warn-conflicts --only-binary=:all: \
		--python-version $(GPU_PYTHON_VERSION) --target .whl/$(GPU_PYTHON_VERSION) \
		$(foreach glibc,2014 _2_28 _2_31,--platform manylinux$(glibc)_$(GPU_MACHINE)) $(GPU_PACKAGES)

test-gpu: $(LINKS)
	$(FROM_CHECKOUT) -m pytest tests/gpu $(if $(HAS_DEVICE),$(DEVICE_TESTS))

bench-gpu: $(LINKS)
	$(FROM_CHECKOUT) -m tokensan.cli doctor --self-test
	$(FROM_CHECKOUT) -m benchmarks.sites --device $(DEVICE)
	$(FROM_CHECKOUT) -m benchmarks.decode --device $(DEVICE) --model random
	$(FROM_CHECKOUT) -m benchmarks.audit --device $(DEVICE) --model random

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
	$(PYTHON) -m tests.support.rigs 0.17.1 0.36.0 sglang
	$(BIN)/python -m tests.faults

soak: $(READY)
	SOAK_REQUESTS=$(SOAK_REQUESTS) $(BIN)/pytest tests/soak -rP

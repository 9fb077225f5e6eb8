# vLLM has no build for a newer Python.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
MODEL ?= HuggingFaceTB/SmolVLM-500M-Instruct
DEVICE ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),gpu,cpu)

BIN := .venv/bin
READY := .venv/.ready-$(DEVICE)

# One tile an image, blocks small enough for it to be cached, and no wait for compilation.
SERVE_cpu := --enforce-eager --block-size 32 --mm-processor-kwargs '{"do_image_splitting": false}'
SERVE_cpu += $(if $(shell grep -m1 bf16 /proc/cpuinfo),,--dtype float32)
ENV_cpu := VLLM_CPU_KVCACHE_SPACE=2 VLLM_CPU_NUM_OF_RESERVED_CPU=0

# uv installs no bytecode. If Python may not keep any, each of an engine's processes compiles vLLM.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup serve test test-all test-next lint pins

setup: $(READY)

$(READY): pyproject.toml requirements/$(DEVICE).txt requirements/install.sh
	PYTHON=$(PYTHON) sh requirements/install.sh $(DEVICE)
	touch $@

serve: setup
	$(ENV_$(DEVICE)) $(BIN)/vllm-pti serve $(MODEL) $(SERVE_$(DEVICE)) $(ARGS)

test: setup
	$(BIN)/pytest $(ARGS)

test-all: setup
	$(BIN)/pytest -m '' $(ARGS)
	$(if $(filter cpu,$(DEVICE)),$(MAKE) test-next)

# That vLLM has only model runner V2, which a CPU runs under Triton's interpreter.
test-next: .venv/next/.ready
	TRITON_INTERPRET=1 PYTHONPATH=$(CURDIR)/.venv/next:$(CURDIR)/tests/runner_v2 \
		$(BIN)/pytest -m each_release $(ARGS)

.venv/next/.ready: $(READY) requirements/next.txt requirements/next.sh
	sh requirements/next.sh
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

PINNED := --universal --python-version $(PYTHON_VERSION) --upgrade --generate-hashes \
	--no-header --no-annotate --quiet
COMPILE := $(BIN)/uv pip compile pyproject.toml --all-extras --group dev $(PINNED)

pins: setup
	$(COMPILE) requirements/cpu.in --override requirements/cpu-overrides.txt \
		--excludes requirements/cpu-excludes.txt -o requirements/cpu.txt
	$(COMPILE) requirements/gpu.in -o requirements/gpu.txt
	$(BIN)/uv pip compile requirements/next.in --no-deps $(PINNED) -o requirements/next.txt

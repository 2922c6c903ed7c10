# Each target makes the environment that it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install -q --no-compile
PYTEST := $(BIN)/pytest -q $(PYTEST_OPTIONS)

# Python compiles only the modules that are imported, once. DeepSpeed's operators belong to this environment's paths.
unexport PYTHONDONTWRITEBYTECODE
export TORCH_EXTENSIONS_DIR ?= $(CURDIR)/.venv/operators

# Many tests wait for a timeout or for another rank, so there is one more worker than there are cores.
WORKERS ?= $(shell echo $$(($$(nproc) + 1)))
OLDER_RELEASES ?= 0.16.9 0.18.9
CORE_TESTS := $(patsubst %,tests/teardown/test_%.py,memory plain_model gathered) tests/fixes/test_no_destroy.py \
	tests/distributed/test_process_groups.py::test_mics_replicas_decide_together
QUICK_TESTS := $(CORE_TESTS) $(patsubst %,tests/teardown/test_%.py,modes refusals ownership several_engines capacity) \
	tests/shards/test_live_engine.py tests/shards/test_master.py tests/fixes/test_patch.py tests/engine \
	tests/reports/test_reports.py tests/memory/test_available.py tests/distributed/test_logging.py tests/test_scope.py \
	tests/teardown/test_lists_and_modes.py
LIVE_TESTS := $(patsubst %,tests/fixes/test_%.py,edits whole_copies frozen_layers saved_views live_model) \
	tests/integrations/test_running_trainers.py
NCCL_TESTS := tests/shards tests/weights tests/sleeping tests/snapshots tests/recovery tests/together \
	tests/test_resolve.py tests/fixes/test_pinned_buffers.py $(LIVE_TESTS) \
	$(patsubst %,tests/distributed/test_%.py,process_groups out_of_step agreement store failed_ranks) \
	$(patsubst %,tests/teardown/test_%.py,fault_sequences failed_teardown parallelism modes gathered capacity \
	quantized ownership by_hand every_engine lists_and_modes)
VLLM_OPTIONS ?= --all-cases
STACKS ?= $(basename $(notdir $(wildcard stacks/*.yml)))
BENCHMARKS ?= compare live_weights link roll_back recovery scaling store frameworks growth overhead detection \
	holders big_heap peaks creep live_model

.PHONY: demo test test-all test-quick test-unfrozen test-releases test-stacks test-nccl test-upstream coverage lint bench
.PHONY: test-vllm operators releases
.PRECIOUS: .stacks/%/ready

demo: .venv/runtime
	$(BIN)/deepspeed-clean check

test: .venv/dev operators
	$(PYTEST) -n $(WORKERS) --dist worksteal

test-all: .venv/dev operators
	$(PYTEST) -n $(WORKERS) --dist worksteal --all-cases

test-quick: .venv/dev
	$(PYTEST) -n auto --one-case $(QUICK_TESTS) -k "not (native or hundred or peak or loop)"

test-unfrozen: .venv/dev
	GC_FREEZE=0 $(PYTEST) -n auto --one-case $(CORE_TESTS) -k "not (native or hundred)"

test-releases: releases
	for release in $(OLDER_RELEASES); do \
		echo "DeepSpeed $$release"; \
		PYTHONPATH=$(CURDIR)/.releases/$$release $(PYTEST) -n auto $(CORE_TESTS) \
			-k "not (native or fp16 or client or hundred or peak)" || exit; \
	done

# Other releases of Python, PyTorch and the frameworks, from stacks/. These targets need micromamba.
# They leave out the native Adam and NVMe, which do not compile against every conda build of PyTorch.
test-stacks: $(STACKS:%=test-stack-%)

test-stack-%: export TORCH_EXTENSIONS_DIR = $(CURDIR)/.stacks/$*/operators
test-stack-%: .stacks/%/ready
	.stacks/$*/bin/deepspeed-clean check
	.stacks/$*/bin/pytest -q -n auto $(PYTEST_OPTIONS) $(CORE_TESTS) tests/tools \
		-k "not (native or client or hundred or peak)"
	.stacks/$*/bin/pytest -q -n auto $(PYTEST_OPTIONS) --one-case tests/test_resolve.py tests/integrations tests/weights \
		$(LIVE_TESTS) tests/sleeping tests/snapshots tests/teardown/test_every_engine.py tests/teardown/test_lists_and_modes.py \
		-k "not (native or nvme)"

# For a machine with a GPU, in its own environment: the one in .venv has the pinned CPU build of PyTorch.
test-nccl:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'This target needs a GPU.'"
	$(PYTHON) -m pytest -q -n 6 -m several_ranks $(NCCL_TESTS) $(PYTEST_OPTIONS)

# Real vLLM and OpenRLHF. A third party's build of vLLM generates, and names and values are checked against its makers'.
test-vllm: .venv/vllm/ready operators
	.venv/vllm/bin/python -m pytest -q -n 2 --dist worksteal tests/generators $(VLLM_OPTIONS) $(PYTEST_OPTIONS)

# The operators are compiled apart from this project's, since their sources are in another place.
test-upstream: .venv/dev build/upstream/formatters
	PATH=$(CURDIR)/$(BIN):$(CURDIR)/build/upstream/formatters/bin:$$PATH \
		TORCH_EXTENSIONS_DIR=$(CURDIR)/build/upstream/operators patches/check.sh "$(CLONE)" $(PYTEST_OPTIONS)

# Tracing holds on to frames, so a few tests of holders fail here.
coverage: .venv/dev operators
	rm -rf build/coverage
	-$(BIN)/coverage run -m pytest -q -n $(WORKERS) --dist worksteal $(PYTEST_OPTIONS)
	$(BIN)/coverage combine -q
	$(BIN)/coverage report

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

bench: .venv/dev
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done
	$(BIN)/python -m benchmarks.tables

operators: .venv/runtime
	$(BIN)/python -m rig.operators

releases: .venv/dev $(OLDER_RELEASES:%=.releases/%/deepspeed)

.venv/runtime: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) -r requirements.txt -e .
	touch $@

.venv/dev: .venv/runtime requirements-dev.txt
	$(PIP) -r requirements-dev.txt
	touch $@

# It sees the packages of .venv behind its own. The makers' wheel is for CUDA, so only its Python is kept.
.venv/vllm/ready: .venv/dev $(wildcard stacks/vllm/*.txt)
	$(PYTHON) -m venv --clear .venv/vllm
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(.venv/vllm/bin/python -c 'import site; print(site.getsitepackages()[0])')/behind.pth"
	.venv/vllm/bin/pip install -q --no-compile --no-deps --require-hashes -r stacks/vllm/cpu-build.txt
	.venv/vllm/bin/pip install -q --no-compile --no-deps -r stacks/vllm/packages.txt
	.venv/vllm/bin/pip install -q --no-compile --no-deps --target .venv/vllm/makers vllm==0.32.0
	find .venv/vllm/makers -name '*.so' -delete
	touch $@

build/upstream/formatters:
	$(PYTHON) -m venv $@
	$@/bin/pip install -q yapf==0.40.0 flake8==5.0.4 codespell==2.1.0

.releases/%/deepspeed: | .venv/dev
	$(PIP) --no-deps --target .releases/$* deepspeed==$*

# The package goes in last, with every version that is there held fixed, so this fails if it would change one.
.stacks/%/ready: stacks/%.yml pyproject.toml
	micromamba create -y -q -p $(CURDIR)/.stacks/$* -f $<
	.stacks/$*/bin/pip list --format=freeze > .stacks/$*/versions.txt
	.stacks/$*/bin/pip install -q -c .stacks/$*/versions.txt -e ".[transformers,lightning,pytest]"
	touch $@

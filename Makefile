# Each target makes the environment that it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin

OLDER_RELEASES ?= 0.15.4 0.16.9 0.18.9
CORE_TESTS := tests/test_memory.py tests/test_plain_model.py tests/test_gathered.py tests/test_no_destroy.py \
	tests/test_process_groups.py::test_mics_replicas_decide_together \
	-k "not (native or fp16 or client or hundred)"
NCCL_TESTS := $(patsubst %,tests/test_%.py,process_groups interrupted_gather fault_sequences failed_teardown \
	out_of_step ranks store parallelism modes master gathered fitting quantized ownership by_hand)

.PHONY: demo test test-nccl test-releases lint

demo: .venv/runtime
	$(BIN)/deepspeed-clean check

test: .venv/dev
	$(BIN)/pytest -q -n auto

# For a machine with a GPU, in its own environment: the one in .venv has the pinned CPU build of PyTorch.
test-nccl:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'This target needs a GPU.'"
	$(PYTHON) -m pytest -q -n 6 -m several_ranks $(NCCL_TESTS) $(PYTEST_OPTIONS)

test-releases: .venv/dev $(OLDER_RELEASES:%=.releases/%/deepspeed)
	for release in $(OLDER_RELEASES); do \
		echo "DeepSpeed $$release"; \
		PYTHONPATH=$(CURDIR)/.releases/$$release $(BIN)/pytest -q -n auto $(CORE_TESTS) || exit; \
	done

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/runtime: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt -e .
	touch $@

.venv/dev: .venv/runtime requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

.releases/%/deepspeed: | .venv/dev
	$(BIN)/pip install -q --no-deps --target .releases/$* deepspeed==$*

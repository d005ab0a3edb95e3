PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt
OLDEST_TRITON := 3.6.0

.PHONY: serve test test-models test-features test-faults test-vllm test-triton test-triton-oldest test-gpu test-install test-operations test-rdma test-long lint format bench bench-features bench-gpu

serve: $(VENV)/installed ## make serve MODEL=... ARGS="--port 9000"
	@exec $(BIN)/pd serve $(MODEL) $(ARGS)

test: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-models: $(VENV)/installed-dev ## each family and each tensor-parallel size
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m models $(ARGS)

test-features: $(VENV)/installed-dev ## the optional features, through real clusters
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m features $(ARGS)

test-faults: $(VENV)/installed-dev ## failover, fences and drains, through real clusters
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m faults $(ARGS)

test-vllm: $(VENV)/installed-dev ## a real vLLM as a prefill node: make test-vllm VLLM_ENV=PATH
	@test -x "$(VLLM_ENV)/bin/python" || { echo "give an environment that has vLLM: make test-vllm VLLM_ENV=PATH"; exit 1; }
	TESTED_VLLM=$(abspath $(VLLM_ENV)) $(BIN)/pytest -m vllm $(ARGS)

test-triton: $(VENV)/installed-dev ## the cuda backend without a GPU: in Triton's interpreter, and through its compiler
	TRITON_INTERPRET=1 OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m triton $(ARGS)

test-triton-oldest: $(VENV)/triton-$(OLDEST_TRITON)/installed ## compiles every kernel with the oldest Triton that pd takes
	export PYTHONPATH=$(abspath $(<D)) && \
	$(BIN)/python -c 'import triton; assert triton.__version__ == "$(OLDEST_TRITON)", triton.__version__' && \
	$(BIN)/pytest -m triton tests/pd/backends/cuda/test_compiling.py tests/pd/backends/cuda/test_kernel_cache.py $(ARGS)

test-gpu: $(VENV)/installed-dev
	$(BIN)/pytest -m gpu $(ARGS)

test-install: $(VENV)/installed-dev ## installs a wheel and a git URL elsewhere, and serves from them
	$(BIN)/pytest -m install $(ARGS)

test-operations: $(VENV)/installed-dev ## launching, deploy/, Prometheus and the page; as root, after .ci/programs
	PATH=$(abspath $(VENV))/programs/bin:$$PATH:/usr/sbin $(BIN)/pytest -m operations $(ARGS)

test-rdma: $(VENV)/installed-dev ## the transports over real verbs; without an RDMA device, in a virtual machine
	tests/rdma/run $(BIN)/python $(ARGS)

test-long: $(VENV)/installed-dev ## the soak, and 100,000 seeds of the simulator
	$(BIN)/pytest -m long $(ARGS)
	$(BIN)/python -m tests.simulation 0 100000

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/installed-dev ## needs two idle cores
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.families
	$(BIN)/python -m benchmarks.long_prompt
	$(BIN)/python -m benchmarks.perplexity
	$(BIN)/python -m benchmarks.transports
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m benchmarks.relay
	$(BIN)/python -m benchmarks.host
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.overload

bench-features: $(VENV)/installed-dev ## speculative decoding, KV offloading and the lossy modes; needs two idle cores
	$(BIN)/python -m benchmarks.speculation
	$(BIN)/python -m benchmarks.speculation_overhead
	$(BIN)/python -m benchmarks.offload
	$(BIN)/python -m benchmarks.compression
	$(BIN)/python -m benchmarks.sparse_kv
	$(BIN)/python -m benchmarks.features

bench-gpu: $(VENV)/installed-dev ## needs one GPU, takes under 8 minutes, and saves bench-gpu.json
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "pd needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	@touch $(VENV)/installed $@

# Beside the pinned Triton, which stays as it is.
$(VENV)/triton-$(OLDEST_TRITON)/installed: | $(VENV)/installed-dev
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --upgrade --target $(@D) triton==$(OLDEST_TRITON)
	@touch $@

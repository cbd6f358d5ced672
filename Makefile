PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
INSTALL := $(BIN)/python $(PIP_INSTALL)

# The oldest and newest releases that the plugin supports. To see what another changed: make test-vllm VLLM=0.36.0
VLLM ?= 0.25.1 0.35.0
SIDE_BY_SIDE := --numprocesses auto --maxprocesses 4 --dist worksteal
# The last numpy for Python 3.10 has no defaults for its type parameters, so mypy is less strict there.
FOR_OLD_NUMPY = $(if $(wildcard $(VENV)/lib/python3.10),--allow-any-generics --no-warn-return-any)

.PHONY: demo test lint compile test-processes test-exhaustive test-vllm test-hub benchmark docs

demo: $(VENV)/product
	$(BIN)/ckptfix convert examples/gptoss-trained-nvfp4 build/demo --force
	$(BIN)/ckptfix verify build/demo --reference examples/gptoss-trained-bf16

test: $(VENV)/development
	$(MAKE) --jobs 2 lint compile
	OMP_NUM_THREADS=1 $(BIN)/pytest $(SIDE_BY_SIDE)

lint: $(VENV)/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(FOR_OLD_NUMPY)

compile: $(VENV)/development
	$(BIN)/python -m compileall -q ckptfix
	$(BIN)/python -m ckptfix.precompile

# The few tests that must start Python anew, which takes seconds each time.
test-processes: $(VENV)/development compile
	OMP_NUM_THREADS=1 $(BIN)/pytest -m processes $(SIDE_BY_SIDE)

# The same tests on every other checkpoint, target and deployment that they apply to.
test-exhaustive: $(VENV)/development
	OMP_NUM_THREADS=1 $(BIN)/pytest -m exhaustive $(SIDE_BY_SIDE)

# Holds the rules and the plugin against vLLM's own flag parser, kernel choice and loaders, with no GPU.
test-vllm: $(VLLM:%=test-vllm-%)

test-vllm-%: $(VENV)/vllm/installed $(VENV)/vllm-%/installed
	OMP_NUM_THREADS=1 PYTHONPATH=$(abspath $(VENV))/vllm-$* $(VENV)/vllm/bin/pytest -m vllm $(SIDE_BY_SIDE) $(ARGS)

# Downloads SmolLM2-135M-Instruct, and quantizes it with the real producers.
test-hub: $(VENV)/development $(VENV)/llmcompressor/installed
	LLMCOMPRESSOR_PYTHON=$(abspath $(VENV))/llmcompressor/bin/python $(BIN)/pytest -m hub tests/producers

# Needs 50 GB of disk and 20 GB of memory. For a part of it: make benchmark ARGS="--only start"
benchmark: $(VENV)/product
	$(INSTALL) --editable '.[benchmark]'
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/product
	$(BIN)/python -m ckptfix.reports.codes_page > docs/codes.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/product: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/development: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/product

# llm-compressor needs another transformers than ModelOpt does.
$(VENV)/llmcompressor/installed: constraints.txt | $(BIN)/python
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $$(grep -E '^(torch|llmcompressor)==' $<)
	touch $@

# Apart from the development packages, so that make test shows that ckptfix needs none of these.
$(VENV)/vllm/installed: pyproject.toml constraints.txt tests/engines/imports.txt | $(BIN)/python
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) --editable '.[dev]' --requirement tests/engines/imports.txt
	touch $@

.PRECIOUS: $(VENV)/vllm-%/installed
$(VENV)/vllm-%/installed: tests/engines/install_engine.py | $(BIN)/python
	$(BIN)/python $< vllm-$* $(@D)
	touch $@

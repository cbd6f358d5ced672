PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-hub benchmark docs

demo: $(VENV)/product
	$(BIN)/ckptfix convert examples/gptoss-trained-nvfp4 build/demo --force
	$(BIN)/ckptfix verify build/demo --reference examples/gptoss-trained-bf16

test: $(VENV)/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m compileall -q ckptfix
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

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

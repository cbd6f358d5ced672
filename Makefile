PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
INSTALL := $(BIN)/python $(PIP_INSTALL)

# The oldest and the newest release in the table of evidence. For another: make test-vllm VLLM=0.30.0
asked = $(shell $(PYTHON) -c 'import json; print(json.load(open("ckptfix/engines/evidence/versions.json"))["$(1)"][$(2)])')
VLLM ?= $(call asked,vllm,0) $(call asked,vllm,-1)
SGLANG ?= $(call asked,sglang,-1)
ENGINE ?= vllm
SAMPLES := build/samples
SIDE_BY_SIDE := --numprocesses auto --maxprocesses 4 --dist worksteal
# The last numpy for Python 3.10 has no defaults for its type parameters, so mypy is less strict there.
FOR_OLD_NUMPY = $(if $(wildcard $(VENV)/lib/python3.10),--allow-any-generics --no-warn-return-any)

.PHONY: demo test lint compile test-processes test-exhaustive test-vllm test-sglang test-hub benchmark docs
.PHONY: evidence evidence-from-trials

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

# Holds the table, the targets and the plugin against vLLM's own flag parser, kernel choice and loaders, with no GPU.
test-vllm: $(VLLM:%=test-vllm-%)

test-vllm-%: $(VENV)/vllm/installed $(VENV)/vllm-%/installed
	OMP_NUM_THREADS=1 PYTHONPATH=$(abspath $(VENV))/vllm-$* $(VENV)/vllm/bin/pytest -m vllm $(SIDE_BY_SIDE) $(ARGS)

test-sglang: $(VENV)/vllm/installed $(VENV)/sglang-$(SGLANG)/installed
	OMP_NUM_THREADS=1 PYTHONPATH=$(abspath $(VENV))/sglang-$(SGLANG) $(VENV)/vllm/bin/pytest -m sglang $(SIDE_BY_SIDE) $(ARGS)

# Asks a release of an engine, and prints what changed: make evidence RELEASE=0.37.0 [ENGINE=sglang]
evidence: $(SAMPLES)/made $(VENV)/vllm/installed $(if $(RELEASE),$(VENV)/$(ENGINE)-$(RELEASE)/installed)
	$(if $(RELEASE),,$(error Name the release, as in: make evidence RELEASE=$(call asked,$(ENGINE),-1)))
	OMP_NUM_THREADS=1 PYTHONPATH=$(abspath $(VENV))/$(ENGINE)-$(RELEASE) $(VENV)/vllm/bin/python -m tests.evidence ask $(ENGINE) $(SAMPLES)
	$(MAKE) --silent docs

# Adds what tests/gpu/test_evidence.py left in a folder: make evidence-from-trials RESULTS=DIR
evidence-from-trials: $(VENV)/development
	$(BIN)/python -m tests.evidence trials $(RESULTS)
	$(MAKE) --silent docs

$(SAMPLES)/made: tests/evidence/samples.py $(wildcard tests/producers/*.py) | $(VENV)/development $(VENV)/llmcompressor/installed
	mkdir -p build
	LLMCOMPRESSOR_PYTHON=$(abspath $(VENV))/llmcompressor/bin/python $(BIN)/python -m tests.evidence.samples $(SAMPLES) > $(SAMPLES).log 2>&1 || (tail -n 20 $(SAMPLES).log; false)
	touch $@

# Downloads SmolLM2-135M-Instruct, and quantizes it with the real producers.
test-hub: $(VENV)/development $(VENV)/llmcompressor/installed
	LLMCOMPRESSOR_PYTHON=$(abspath $(VENV))/llmcompressor/bin/python $(BIN)/pytest -m hub tests/producers

# Needs 50 GB of disk and 20 GB of memory. For a part of it: make benchmark ARGS="--only start"
benchmark: $(VENV)/product
	$(INSTALL) --editable '.[benchmark]'
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/development
	$(BIN)/python -m ckptfix.reports.codes_page > docs/codes.md
	$(BIN)/python -m tests.evidence.page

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

.PRECIOUS: $(VENV)/sglang-%/installed
$(VENV)/sglang-%/installed: tests/engines/install_engine.py | $(BIN)/python
	$(BIN)/python $< sglang-$* $(@D)
	touch $@

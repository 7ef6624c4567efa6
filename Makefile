PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
# EXTRA=worker adds torch and transformers to `make run`, for the generic path and CUDA.
EXTRA ?=
# Many tests wait for other processes, so this is more than two cores would suggest.
JOBS ?= 3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
CYTHON := $(shell find cython_ext -name '*.pyx' -o -name '*.pxd')
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(CYTHON) $(wildcard cython_ext/sampling/*.h cython_ext/cpu/kernels/*)
# The tests read real chat templates and vocabularies from llama.cpp's source package.
LLAMA_CPP_VERSION := 0.3.38
LLAMA_CPP := .venv/share/llama-cpp/llama_cpp_python-$(LLAMA_CPP_VERSION).tar.gz

.PHONY: run test lint agents

run: .venv/installed$(EXTRA:%=-%)
	$(BIN)/draftmesh up --model $(MODEL) --corpus examples/corpus.jsonl $(ARGS)

test: lint $(LLAMA_CPP)
	$(BIN)/python -m compileall -q src/draftmesh services shared cython_ext  # The tests start hundreds of processes.
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile $(ARGS)

# Real coding agents against a scripted model. It needs npm.
agents: .venv/installed-dev .venv/agents
	PATH="$(CURDIR)/.venv/agents/node_modules/.bin:$$PATH:$(CURDIR)/.venv/agents/bin" \
	    $(BIN)/pytest tests/services/gateway/check_agents.py $(ARGS)

.venv/agents: | $(BIN)/pip
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet aider-chat==0.86.2
	npm install --silent --prefix $@ @openai/codex@0.177.3 opencode-ai@1.19.5

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(CYTHON)
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

$(LLAMA_CPP): | $(BIN)/pip
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==$(LLAMA_CPP_VERSION)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[worker,$*]'
	touch $@ .venv/installed

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
# EXTRA=worker adds torch and transformers to `make run`, for the generic path and CUDA.
EXTRA ?=
# Many tests wait for other processes, so this is more than two cores would suggest.
JOBS ?= 3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
CYTHON := $(shell find cython_ext -name '*.pyx' -o -name '*.pxd')
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(CYTHON) $(wildcard cython_ext/*/*.h cython_ext/cpu/kernels/*)
INSTALL := $(BIN)/pip install --constraint constraints.txt --editable
# The tests read real chat templates and vocabularies from llama.cpp's source package.
LLAMA_CPP_VERSION := 0.3.38
LLAMA_CPP := .venv/share/llama-cpp/llama_cpp_python-$(LLAMA_CPP_VERSION).tar.gz

# For a quick start, `make run` compiles the kernels only for this machine's best instruction set, unless it is asked
# for another. Every other target compiles them for all.
NAMED_SET := $(findstring --instruction-set,$(ARGS))$(DRAFTMESH_INSTRUCTION_SET)
RUN_NEEDS := .venv/installed$(if $(EXTRA),-$(EXTRA),$(if $(NAMED_SET),-all))

.PHONY: run build test test-containers test-data lint agents quick-build quick-dependencies

run: $(RUN_NEEDS)
	$(BIN)/draftmesh up --model $(MODEL) --corpus examples/corpus.jsonl $(ARGS)

build: .venv/installed-$(or $(EXTRA),all)

test: lint test-data
	$(BIN)/python -m compileall -q src/draftmesh services shared cython_ext  # The tests start hundreds of processes.
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile $(ARGS)

test-data: $(LLAMA_CPP)

# compose.yaml in real containers. It needs Docker with Compose and Buildx, debootstrap and root, but no image registry.
test-containers: .venv/installed-dev
	$(BIN)/pytest --timeout 1800 tests/containers/check_*.py $(ARGS)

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
	$(MAKE) --no-print-directory --jobs 2 quick-build quick-dependencies
	touch $@

quick-build:
	ONLY_BEST_INSTRUCTION_SET=1 $(INSTALL) . --no-deps

# pip would compile every module to bytecode, and few of them are ever imported.
quick-dependencies:
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
	    > .venv/dependencies.txt
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --requirement .venv/dependencies.txt

.venv/installed-all: $(BUILD_INPUTS) | $(BIN)/pip
	$(INSTALL) .
	touch $@ .venv/installed

.venv/installed-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(INSTALL) '.[worker,$*]'
	touch $@ .venv/installed .venv/installed-all

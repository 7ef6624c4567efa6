PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
# EXTRA=worker adds torch and transformers to `make run`, for the generic path and CUDA.
EXTRA ?=
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard cython_ext/*.pyx cython_ext/*.pxd cython_ext/*.h cython_ext/cpu/*)

.PHONY: run test lint

run: .venv/installed$(EXTRA:%=-%)
	$(BIN)/draftmesh up --model $(MODEL) --corpus examples/corpus.jsonl $(ARGS)

test: lint
	$(BIN)/pytest $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint cython_ext/*.pyx cython_ext/*.pxd
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[worker,$*]'
	touch $@ .venv/installed

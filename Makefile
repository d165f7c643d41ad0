# Each target does its own set-up, in .venv and build/.
PYTHON ?= python3
VENV ?= .venv
PY := $(VENV)/bin/python
PIP := $(PY) -m pip --disable-pip-version-check --quiet
export PATH := $(abspath $(VENV))/bin:$(PATH)

PROMPT ?= Explain in two sentences why the sky is blue.
NATIVE_SOURCES := CMakeLists.txt $(shell find csrc -type f)
FORMATTED := $(shell find csrc kernels tests benchmarks -type f | grep -E '\.(h|c|cpp|mm|cu)$$')

.PHONY: build demo check test lint lint-sources test-native test-python test-package dev bench stubs format clean
build: $(VENV)/built

include tests/metal_sim/rules.mk

$(VENV)/tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) install 'scikit-build-core>=0.11' 'nanobind>=3.1,<4' cmake ninja
	touch $@

INSTALL := $(PIP) install --no-build-isolation --config-settings build-dir=build/python
$(VENV)/built: $(VENV)/tools $(NATIVE_SOURCES)
	$(INSTALL) --editable '.[llm,cuda]'
	touch $@

dev: $(VENV)/dev
$(VENV)/dev: pyproject.toml | build
	$(INSTALL) --editable '.[dev]'
	touch $@

demo: export PROMPT := $(PROMPT)
demo: build
	ferrule generate "$$PROMPT"

check: lint-sources
	$(PY) -m pytest -q -r fE -n 2 -m 'not slow'

test: lint test-python

lint-sources: dev
	ruff check
	ruff format --check
	mypy
	lint-imports --no-cache --no-logo
	@echo clang-format --dry-run
	@clang-format --dry-run --Werror $(FORMATTED)

lint: lint-sources
	cmake -B build/strict -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(abspath $(PY)) \
	  -DFERRULE_WERROR=ON -DCMAKE_CXX_FLAGS_RELEASE=-O0
	cmake --build build/strict

# With the stand-in's toolchain, the Metal backend is under the sanitizers too.
SANITIZED := $(if $(HAVE_METAL_SIM),-DCMAKE_CXX_COMPILER=clang++-19 -DFERRULE_METAL_SIM=ON)
test-native: sanitize-address sanitize-thread
sanitize-address: SANITIZERS := address,undefined
sanitize-thread: SANITIZERS := thread
sanitize-%: dev
	cmake -B build/$@ -G Ninja --log-level=WARNING $(SANITIZED) -DFERRULE_SANITIZE=$(SANITIZERS) \
	  -DPython_EXECUTABLE=$(abspath $(PY)) -DFERRULE_PYTHON=OFF -DFERRULE_TESTS=ON \
	  -DFERRULE_WERROR=ON -DCMAKE_CXX_FLAGS_RELEASE=-O0
	cmake --build build/$@
	ctest --test-dir build/$@ --output-on-failure --timeout 300 -j 2

test-python: dev
	$(PY) -m pytest -n 2

test-package: dev
	tests/package.sh

bench: dev
ifeq ($(shell uname -s),Darwin)
	$(PIP) install 'mlx>=0.32.5' 'mlx-lm>=0.32.2'
	$(PY) benchmarks/against_mlx.py
else
	cmake -B build/bench -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(abspath $(PY)) \
	  -DFERRULE_BENCHMARKS=ON
	cmake --build build/bench --target encode_benchmarks unwrap
	$(PY) benchmarks/dispatch.py --native build/bench/benchmarks/native
	for name in recording views checks matmul few_rows attention tiles decode startup soak llm_soak crowding; do \
	  $(PY) benchmarks/$$name.py || exit; done
	if $(PY) -c 'import torch, transformers' 2>/dev/null; then \
	  $(PY) benchmarks/torch_models.py && $(PY) benchmarks/torch_op.py; fi
endif

stubs: build
	$(PY) tests/stubs.py python/ferrule/_core.pyi

format: dev
	ruff check --quiet --select I,RUF022 --fix
	ruff format
	clang-format -i $(FORMATTED)

clean:
	rm -rf build $(VENV)/built

# The everyday commands. Each installs what it lacks; see docs/development.md.
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/graft
REFERENCE := $(CACHE)/reference/bin
CMAKE_ARGS ?=
PARTS ?=
FILES ?=
TARGETS ?=
PREFIX ?= /usr/local
DIST ?= dist
SECONDS = 600
WITH_PYTHON := -DGRAFT_PYTHON=ON -DPython_EXECUTABLE=$(REFERENCE)/python
CTEST := ctest --output-on-failure --no-tests=error --timeout 900
ARM_PYTEST := GRAFT_BUILD=build-arm/emulated $(REFERENCE)/python -m pytest --numprocesses auto

.PHONY: build install deb wheel manylinux manylinux-test demo test sanitize race churn arm fuzz bench lint format clean configure-sanitize
.NOTPARALLEL:

# A first build leaves the tests out, so that it needs none of their libraries.
build:
	@scripts/setup build
	@cmake $(if $(wildcard build/build.ninja),-B build,--preset release -DGRAFT_TESTS=OFF) \
	  $(CMAKE_ARGS) >/dev/null
	cmake --build build --target graft

install: build
	cmake --build build --target graft_shared
	cmake --install build --prefix $(PREFIX)

deb: build
	@scripts/setup package
	cmake --build build
	cpack --config build/CPackConfig.cmake -B $(DIST)

wheel:
	@scripts/setup build cuda python
	scripts/wheel $(DIST)

manylinux:
	@scripts/setup manylinux
	scripts/wheel --manylinux $(DIST)

manylinux-test: manylinux
	@scripts/setup build test reference cuda bullseye
	@cmake --preset release $(CMAKE_ARGS) >/dev/null
	cmake --build build --target emulated_cublasLt emulated_nccl
	GRAFT_DIST=$(DIST) $(REFERENCE)/python -m pytest tests/reference/manylinux_wheel.py

demo: build
	scripts/demo

# One worker more than cores, since tests often wait on servers. xdist's own order would leave the
# files with few, slow tests for the end, and cores idle.
test:
	@scripts/setup build test reference cuda package
	@cmake --preset release $(WITH_PYTHON) $(CMAKE_ARGS) >/dev/null
	cmake --build build
	$(CTEST) --test-dir build --parallel $$(nproc)
	$(REFERENCE)/python -m pytest tests/reference --numprocesses $$(($$(nproc) + 1)) \
	  --maxprocesses 8 --dist loadfile --no-loadscope-reorder

bench: build
	@scripts/setup test reference
	@cmake --preset release $(CMAKE_ARGS) >/dev/null
	cmake --build build --target tools
	$(REFERENCE)/python bench/run.py $(PARTS)

configure-sanitize:
	@scripts/setup build test clang cuda reference
	@cmake --preset sanitize $(WITH_PYTHON) >/dev/null

sanitize: configure-sanitize
	cmake --build build-sanitize --target unit fuzz
	$(CTEST) --test-dir build-sanitize --parallel $$(nproc)
	scripts/fuzz build-sanitize 0

# Sharded runs are left out: Clang 16's ThreadSanitizer misses the timed lock that guards MPI.
race:
	@scripts/setup build clang race reference
	@cmake --preset race >/dev/null
	cmake --build build-race --target graft
	GRAFT_BUILD=build-race GRAFT_CHURN="40 32 30" \
	  TSAN_OPTIONS="halt_on_error=1 suppressions='$(CURDIR)/tests/race-suppressions.txt'" \
	  $(REFERENCE)/python -m pytest tests/reference/test_serve_churn.py \
	  tests/reference/test_serve_adapters.py tests/reference/test_serve_api.py \
	  tests/reference/test_publish.py tests/reference/test_peer_faults.py \
	  -k "not real_model and not sharded"

arm:
	@scripts/setup build arm reference
	@cmake --preset arm $(CMAKE_ARGS) >/dev/null
	cmake --build build-arm --target graft base_test backend_test
	$(CTEST) --test-dir build-arm --tests-regex '^(base|backend)$$'
	$(ARM_PYTEST) tests/reference/test_parity.py -k "(qwen3_5 or qwen3_moe) and (probabilities or autocast) and not instruction"
	QEMU_CPU=neoverse-n1 GRAFT_ISA=neon-dot $(ARM_PYTEST) tests/reference/test_int8_training.py -k rounding
	QEMU_CPU=cortex-a53 build-arm/emulated/graft doctor

churn: build
	@scripts/setup reference
	GRAFT_CHURN="1000 128 300" $(REFERENCE)/python -m pytest -s tests/reference/test_serve_churn.py

fuzz: configure-sanitize
	cmake --build build-sanitize --target fuzz
	scripts/fuzz build-sanitize $(SECONDS) $(TARGETS)

lint: configure-sanitize
	@scripts/setup lint reference
	PATH="$(REFERENCE):$$PATH" scripts/lint
	$(REFERENCE)/python scripts/tidy.py --build build-sanitize --cache $(CACHE)/tidy $(FILES)

format:
	@scripts/setup lint reference
	PATH="$(REFERENCE):$$PATH" scripts/lint --fix

clean:
	rm -rf build build-sanitize build-race build-arm build-gpu build-wheel build-manylinux dist .mypy_cache .pytest_cache .ruff_cache

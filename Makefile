# make run    build the command, and fuse, check and time the example decoder
# make test   every test: C (plain and sanitized), IR files and Python
# make test-arm  the C tests for aarch64, under qemu-user (Debian only)
# make lint   formatters, linters, type checks, and a build with warnings as errors
# make bench  the benchmarks of docs/performance.md; LLAMA_BENCH=PATH adds those against llama.cpp
# Each installs what it needs.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BIN := .venv/bin
C_FILES = $(shell find benchmarks examples include src python tests -name '*.[ch]')
export PYTHON
# Only the modules that are imported get compiled, and so they must be kept.
unexport PYTHONDONTWRITEBYTECODE

# $(call build,FOLDER,CMAKE FLAGS,TARGETS). With WERROR=ON a folder keeps warnings as errors.
build = cmake -S . -B build/$(1) --log-level=WARNING -DCMAKE_RULE_MESSAGES=OFF \
        -DCMAKE_TARGET_MESSAGES=OFF $(2) && cmake --build build/$(1) -j $(JOBS) --target $(or $(3),all)
STRICTNESS = $(if $(WERROR),TW_WERROR=$(WERROR))
TESTING = -DTW_BUILD_TESTS=ON $(STRICTNESS:%=-D%)
SANITIZING = $(TESTING) -DCMAKE_BUILD_TYPE=Debug '-DCMAKE_C_FLAGS_DEBUG=-g1 -O1'
MEMORY_SANITIZERS := address,undefined

.PHONY: all run test test-c test-python test-arm test-build sanitized-builds lint format bench package clean
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

all:
	@scripts/require cc cmake
	-@scripts/require files
	$(call build,release)

run: all
	build/release/tensorweld bench examples/smollm2.tw

test: test-c test-python

test-build:
	@scripts/require cc cmake cmocka files pkg-config hwloc mpi ip qemu
	$(call build,test,$(TESTING))

# One is Clang's, so that both compilers are tested.
sanitized-builds: test-build
	@scripts/require sanitizers clang
	$(call build,sanitize,$(SANITIZING) -DCMAKE_C_COMPILER=clang -DTW_SANITIZE=$(MEMORY_SANITIZERS))
	$(call build,threads,$(SANITIZING) -DTW_SANITIZE=thread,threaded_tests)

# ThreadSanitizer cannot start where the kernel randomises many bits of an address.
test-c: sanitized-builds
	cd build/test && ctest --output-on-failure -j $(JOBS)
	cd build/sanitize && ctest --output-on-failure -j $(JOBS)
	cd build/threads && $$(setarch -R true 2>/dev/null && echo setarch -R) \
	    ctest --output-on-failure -j $(JOBS) -L threaded

test-arm:
	@scripts/require cmake arm qemu
	$(call build,arm,$(TESTING) -DCMAKE_TOOLCHAIN_FILE=cmake/aarch64.cmake -DTW_WITH_PT2=OFF \
	    -DCMAKE_C_FLAGS_RELEASE=-O1)
	cd build/arm && ctest --output-on-failure -j $(JOBS) -LE long

# The IR files run on the sanitized command. OpenMP's idle threads would spin against other tests.
test-python: test-c package
	TENSORWELD_COMMAND=$(CURDIR)/build/sanitize/tensorweld OMP_WAIT_POLICY=passive \
	    $(BIN)/python -m pytest -q -n $(JOBS) --maxprocesses 4 --dist loadfile $(PYTEST_FLAGS)

.venv/installed: requirements-dev.txt
	@scripts/require python
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -r requirements-dev.txt
	touch $@

package: .venv/installed
	@scripts/require cc cmake files hwloc mpi
	$(BIN)/pip install -q --no-build-isolation --no-deps --config-settings build-dir=build/package \
	    $(STRICTNESS:%=--config-settings cmake.define.%) .

# $(call tidy,FOLDER,PATTERN OF ITS FILES)
tidy = sed -n 's/^ *"file": "\(.*\)",*$$/\1/p' build/$(1)/compile_commands.json | \
       grep -v /build/$(1)/ | grep '$(2)' | sort -u | \
       xargs -d '\n' -n 4 -P $(JOBS) $(BIN)/clang-tidy --quiet -p build/$(1)

lint: WERROR = ON
lint: test-build package
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy & $(call tidy,test,.) && $(call tidy,package,/python/extension/) && wait $$!

format: .venv/installed
	$(BIN)/clang-format -i $(C_FILES)
	$(BIN)/ruff format .

bench: all test-build package
	@scripts/require cxx
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	rm -f build/bench/results.jsonl
	$(BIN)/python benchmarks/against_llama.py $(if $(LLAMA_BENCH),"$$LLAMA_BENCH")
ifdef LLAMA_BENCH
	$(BIN)/python benchmarks/against_llama.py "$$LLAMA_BENCH" --shape qwen3-4b --work short --rounds 1
	$(BIN)/python benchmarks/llama_accuracy.py "$$(dirname "$$LLAMA_BENCH")/llama-perplexity"
endif
	$(BIN)/python benchmarks/from_python.py generate
	$(BIN)/python benchmarks/from_python.py avx2
	$(BIN)/python benchmarks/results.py
	$(BIN)/python benchmarks/norms.py
	$(BIN)/python benchmarks/fusions.py
	$(BIN)/python benchmarks/against_pytorch.py
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/quantised.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/all_reduce.py build/test/all_reduce
	$(BIN)/python benchmarks/parallel.py
	$(BIN)/python benchmarks/rewriting.py
	$(BIN)/python benchmarks/experts.py
	$(BIN)/python benchmarks/fit_devices.py
	$(BIN)/python benchmarks/estimates.py host
	$(BIN)/python benchmarks/estimates.py speed

clean:
	rm -rf build .venv

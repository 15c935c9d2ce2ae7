# make run    build the command, and fuse, check and time the example decoder
# make test   every test: C (plain and sanitized), IR files and Python
# make lint   formatters, linters, type checks, and a build with warnings as errors
# make bench  the benchmarks of docs/performance.md
# Each installs what it needs.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BIN := .venv/bin
C_FILES = $(shell find include src python tests -name '*.[ch]')
export PYTHON

# $(call build,FOLDER,CMAKE FLAGS)
build = cmake -S . -B build/$(1) --log-level=WARNING -DCMAKE_RULE_MESSAGES=OFF \
        -DCMAKE_TARGET_MESSAGES=OFF $(2) && cmake --build build/$(1) -j $(JOBS)

.PHONY: all run test test-c test-python lint format bench package clean
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

all:
	@scripts/require cc cmake
	$(call build,release)

run: all
	build/release/tensorweld bench examples/smollm2.tw

test: test-c test-python

test-c:
	@scripts/require cc cmake cmocka sanitizers
	$(call build,test,-DTW_BUILD_TESTS=ON)
	cd build/test && ctest --output-on-failure -j $(JOBS)
	$(call build,sanitize,-DTW_BUILD_TESTS=ON -DCMAKE_BUILD_TYPE=Debug '-DTW_SANITIZE=$(SANITIZERS)')
	cd build/sanitize && ctest --output-on-failure -j $(JOBS)
SANITIZERS := address,undefined

# The IR files run on the sanitized command.
test-python: test-c package
	TENSORWELD_COMMAND=$(CURDIR)/build/sanitize/tensorweld $(BIN)/python -m pytest -q $(PYTEST_FLAGS)

.venv/installed: requirements-dev.txt
	@scripts/require python
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

package: .venv/installed
	@scripts/require cc cmake
	$(BIN)/pip install -q --no-build-isolation --no-deps --config-settings build-dir=build/package .

lint: .venv/installed
	@scripts/require cc cmake cmocka
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(call build,lint,-DTW_BUILD_TESTS=ON -DTW_BUILD_PYTHON=ON -DTW_WERROR=ON \
	    -DPython3_EXECUTABLE=$(CURDIR)/$(BIN)/python)
	sed -n 's/^ *"file": "\(.*\)",*$$/\1/p' build/lint/compile_commands.json | grep -v /build/lint/ | \
	    sort -u | xargs -d '\n' -n 4 -P $(JOBS) $(BIN)/clang-tidy --quiet -p build/lint

format: .venv/installed
	$(BIN)/clang-format -i $(C_FILES)
	$(BIN)/ruff format .

bench: package
	@scripts/require cxx
	$(BIN)/python benchmarks/against_pytorch.py
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/quantised.py

clean:
	rm -rf build .venv

# make        build the command and the C library, in build/release
# make run    the same, and fuse, check and time the example decoder
# make test   every test: C (plain and sanitized), IR files and Python
# make test-arm  the C tests for aarch64, under qemu-user (Debian only)
# make test-triton  the generated kernels: in Triton's interpreter, and compiled for sm_90
# make gpu    on a GPU, with $(PYTHON)'s own PyTorch: the same tests on it, and the benchmark
# make test-install  the README after a plain pip install, with the newest Transformers
# make test-oldest  rewriting on the oldest PyTorch, without Transformers; needs micromamba
# make test-operators  every imported ATen operator on PyTorch's own samples, which is slow
# make test-harness  lm-eval on the real model: eager, compiled and quantised
# make test-clients  lm-eval and guidellm against a real server
# make test-soak  64 clients on a real server for 20 minutes
# make wheel  a wheel that holds the libraries it needs, in dist
# make lint   formatters, linters, type checks, the layers, and a build with warnings as errors
# make bench LLAMA_BIN=FOLDER OPENVINO_BIN=FOLDER SPEECH=FOLDER  measures docs/performance.md anew
# All but plain `make` install the system packages that they lack.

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
PACKAGING = -q --no-build-isolation --no-deps --config-settings build-dir=build/package \
            $(STRICTNESS:%=--config-settings cmake.define.%)
MEMORY_SANITIZERS := address,undefined

.PHONY: all run test test-c test-python test-arm test-install test-oldest test-operators \
        test-triton gpu test-mutants test-gguf-damage test-harness test-clients test-soak test-build sanitized-builds \
        lint format bench package wheel clean
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

all:
	@command -v cmake >/dev/null || { echo "Install CMake, or let 'make run' do it." >&2; exit 1; }
	$(call build,release,$(STRICTNESS:%=-D%))

run:
	@scripts/require cc cmake
	-@scripts/require files
	$(MAKE) all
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

test-install: .venv/installed
	@scripts/require cc git
	tests/install/run

# PyPI has no CPU build of PyTorch. The tests only read vllm-ascend and torch-npu.
build/oldest/installed: requirements-dev.txt
	micromamba create -y -q -p $(CURDIR)/$(@D) -c conda-forge python=3.11 pytorch-cpu=2.10 numpy pip
	$(@D)/bin/pip install -q --no-compile $$(grep ^pytest== $<)
	$(@D)/bin/pip install -q --no-compile --no-deps --target $(@D)/stacks \
	    vllm-ascend==0.23.0 torch-npu==2.10.0
	touch $@

test-oldest: package build/oldest/installed
	$(BIN)/pip wheel $(PACKAGING) --wheel-dir build/oldest/wheel .
	build/oldest/bin/pip install -q --no-deps --force-reinstall build/oldest/wheel/*.whl
	TENSORWELD_STACKS=$(CURDIR)/build/oldest/stacks OMP_WAIT_POLICY=passive \
	    build/oldest/bin/python -m pytest -q tests/stacks \
	    $(patsubst %,tests/python/test_%.py,pass_manager user_rules dialects check)

# Apart from .venv, where PyTorch and its neighbours would import it in every test.
build/triton/installed: .venv/installed
	$(BIN)/pip install -q --no-compile --no-deps --upgrade --target $(@D) triton==3.9.0
	touch $@

test-triton: package build/triton/installed
	PYTHONPATH=$(CURDIR)/build/triton OMP_WAIT_POLICY=passive \
	    $(BIN)/python -m pytest -q -n $(JOBS) --maxprocesses 4 tests/emitted $(PYTEST_FLAGS)

gpu:
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "there is no GPU")'
	$(PYTHON) -m pytest -q tests/emitted
	$(PYTHON) benchmarks/gpu_kernels.py

test-operators: package
	TENSORWELD_SWEEP=$(or $(SEED),1) OMP_WAIT_POLICY=passive \
	    $(BIN)/python -m pytest -q -n $(JOBS) tests/python/test_opinfo.py $(PYTEST_FLAGS)

test-mutants: package
	TENSORWELD_MUTANTS=100000 $(BIN)/python -m pytest -q -s tests/python/test_prove.py -k mutant

test-gguf-damage: package
	TENSORWELD_GGUF_TRIALS=100 $(BIN)/python -m pytest -q -n $(JOBS) tests/python/test_gguf_damage.py

# It sees the packages of .venv, and adds its own without changing those.
SITE := -c 'import site; print(site.getsitepackages()[0])'
build/harness/installed: .venv/installed
	$(BIN)/python -m venv $(@D)
	$(BIN)/python $(SITE) > "$$($(@D)/bin/python $(SITE))/dev.pth"
	$(@D)/bin/pip install -q --no-compile -c requirements-dev.txt 'lm-eval[api]==0.4.13'
	touch $@

test-harness: package build/harness/installed
	build/harness/bin/python tests/harness/check.py $(or $(SCHEMES),int8)

build/guidellm/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile $$(grep ^torch== requirements-dev.txt) guidellm==0.8.1
	touch $@

test-clients: package build/harness/installed build/guidellm/installed
	build/harness/bin/python tests/harness/clients.py build/guidellm/bin/guidellm

test-soak: package
	$(BIN)/python tests/harness/soak.py

.venv/installed: requirements-dev.txt
	@scripts/require python
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -r requirements-dev.txt
	touch $@

package: .venv/installed
	@scripts/require cc cmake files hwloc mpi
	$(BIN)/pip install $(PACKAGING) .

# Without MPI, whose library works only with the launcher that it came with.
wheel:
	@scripts/require cc python files hwloc
	$(PYTHON) -m venv build/wheel/tools
	build/wheel/tools/bin/pip install -q auditwheel patchelf
	rm -f build/wheel/*.whl
	build/wheel/tools/bin/pip wheel -q --no-deps --wheel-dir build/wheel \
	    --config-settings build-dir=build/wheel \
	    --config-settings cmake.define.CMAKE_DISABLE_FIND_PACKAGE_MPI=ON .
	PATH="$(CURDIR)/build/wheel/tools/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

# $(call tidy,FOLDER,PATTERN OF ITS FILES)
tidy = sed -n 's/^ *"file": "\(.*\)",*$$/\1/p' build/$(1)/compile_commands.json | \
       grep -v /build/$(1)/ | grep '$(2)' | sort -u | \
       xargs -d '\n' -n 4 -P $(JOBS) $(BIN)/clang-tidy --quiet -p build/$(1)

lint: WERROR = ON
lint: test-build package
	cmake -S . -B build/bare --log-level=WARNING -DTW_BUILD_PYTHON=ON -DTW_WITH_PT2=OFF \
	    -DPython3_EXECUTABLE=$(CURDIR)/$(BIN)/python
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/python scripts/check_layers.py
	$(BIN)/mypy & $(call tidy,test,.) && $(call tidy,package,/python/extension/) && \
	    $(call tidy,bare,/python/stdlib/) && wait $$!

format: .venv/installed
	@$(BIN)/clang-format -i $(C_FILES)
	$(BIN)/ruff format .

bench: package all
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/page.py docs/performance.md

clean:
	rm -rf build dist .venv

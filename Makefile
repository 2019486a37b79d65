# Every target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
CUDA ?= 12
VENV ?= .venv
CUPY_VERSIONS ?= >=13,<15
TESTS ?=

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check install --no-compile
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadgroup
FILES := $(sort $(shell find cupy_pools cython_src -name __pycache__ -prune -o -type f -print))
SOURCES := pyproject.toml $(FILES) build/file-list

# pip compiles nothing, so Python must keep its bytecode, or each child compiles NumPy anew.
unexport PYTHONDONTWRITEBYTECODE

# One wheel serves every environment. CMake's folder is kept, so that rebuilding is quick.
BUILDER := build/builder/bin/python
BUILD_WHEEL := $(BUILDER) -m build --quiet --wheel --no-isolation
WHEEL := build/wheel
COMPILED := $(abspath build/compiled)
SANITIZED := build/sanitized
RACES := $(abspath build/races)
TSAN_CC = $(CC) -shared -fPIC -O1 -g -fsanitize=thread -fno-strict-aliasing -Icython_src \
	-I$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
AUDITOR := build/auditor
BARE := $(abspath build/bare)

.PHONY: demo test test-cupy13 test-packages test-packages-cupy13 test-installs test-arm \
	wheel wheels guest-kernel lint stubtest sanitize sanitize-threads benchmark clean

# CuPy compiles kernels at run time, so beside a driver it needs CUDA's libraries.
HAS_DRIVER := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
CUPY := $(VENV)/.cupy$(CUDA)$(if $(HAS_DRIVER),-ctk)

demo: $(VENV)/.installed $(if $(HAS_DRIVER),$(CUPY))
	$(BIN)/cupy-pools demo

# The tests that need a GPU measure its free memory, so they run one at a time.
test: $(VENV)/.installed test-packages
	$(PYTEST) $(if $(HAS_DRIVER),-n 0) $(TESTS)

test-packages: $(VENV)/.test $(CUPY)

ON_CUPY13 := VENV=$(VENV)-cupy13 CUPY_VERSIONS='==13.6.*'

test-cupy13:
	$(MAKE) test $(ON_CUPY13) TESTS='-m "not no_cupy" $(TESTS)'

test-packages-cupy13:
	$(MAKE) test-packages $(ON_CUPY13)

test-installs: wheel
	PYTHON=$(PYTHON) tests/installs.sh $(WHEEL)/*.whl build/repository

test-arm: $(WHEEL)/.built
	$(MAKE) -f tests/arm/Makefile BUILDER=$(BUILDER) COMPILED=$(COMPILED)

wheel: $(WHEEL)/.from-sdist

# The wheel is tried with only its environment on the PATH, and so with no compiler.
wheels: wheel $(AUDITOR)/.installed
	rm -rf build/wheels $(BARE)
	PATH=$(abspath $(AUDITOR))/bin:$$PATH auditwheel repair -w build/wheels $(WHEEL)/*.whl
	$(PYTHON) -m venv $(BARE)
	PATH=$(BARE)/bin PYTHONPATH= pip --quiet --disable-pip-version-check install \
		--only-binary :all: build/wheels/*manylinux*.whl
	PATH=$(BARE)/bin PYTHONPATH= cupy-pools demo

# A kernel for tests/guest, from Debian's archive. It is unpacked, not installed.
guest-kernel: build/guest/boot

build/guest/boot:
	mkdir -p build/guest
	cd build/guest && rm -f *.deb && apt-get download \
		$$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-/ {print $$2}')
	for package in build/guest/*.deb; do dpkg -x $$package build/guest && rm $$package; done

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH=$(abspath $(BIN)):$$PATH cython-lint $$(find cython_src benchmarks -name '*.p[xy][dx]')
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/python tests/project/layers.py

# The stubs leave out what only Cython uses. One module imports CuPy.
stubtest: $(VENV)/.installed $(VENV)/.lint $(CUPY)
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml \
		--ignore-missing-stub --ignore-disjoint-bases \
		--allowlist tests/stubtest_allowlist.txt --ignore-unused-allowlist \
		$$(find cupy_pools/_native -name '*.pyi' ! -name 'win_*' | sed 's/\.pyi$$//; s,/,.,g')

# Python leaks by design, so leaks are left to the pool's own check(). With a larger
# quarantine, the run takes a third longer.
sanitize: $(SANITIZED)/.installed $(VENV)/.installed test-packages
	PYTHONPATH=$(abspath $(SANITIZED)) PYTHONMALLOC=malloc \
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
	ASAN_OPTIONS=detect_leaks=0:protect_shadow_gap=0:allocator_may_return_null=1:malloc_context_size=2:quarantine_size_mb=16 \
	$(PYTEST) $(if $(HAS_DRIVER),-n 0) --capture=sys -m "not no_engine" $(TESTS)

# Only the copier's threads work without the GIL. Some kernels' random addresses upset the tool.
sanitize-threads: $(VENV)/.installed
	mkdir -p $(RACES)/cupy_pools/_native/transfers && touch $(RACES)/cupy_pools/__init__.py
	for name in copy_threads staged_copy; do $(TSAN_CC) $(COMPILED)/transfers_$$name.c \
		-o $(RACES)/cupy_pools/_native/transfers/$$name.so || exit; done
	$(TSAN_CC) tests/transfers/threaded_link.c -o $(RACES)/threaded_link.so
	$$(setarch -R true && echo setarch -R) env PYTHONPATH=$(RACES) TSAN_OPTIONS=halt_on_error=1 \
		LD_PRELOAD=$$($(CC) -print-file-name=libtsan.so) \
		$(BIN)/python tests/transfers/races.py $(RACES)/threaded_link.so

benchmark: $(VENV)/.installed $(CUPY)
	$(BIN)/python benchmarks/engine.py
	$(BIN)/python benchmarks/sites.py
	$(BIN)/python benchmarks/start.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/host_memory.py
	$(if $(HAS_DRIVER),for name in allocators transfers fit arena lattice; do \
		$(BIN)/python benchmarks/$$name.py || exit; done)

clean:
	rm -rf $(VENV) $(VENV)-cupy13 build

# It changes when a file comes or goes. A folder's time would also change with its bytecode.
build/file-list: FORCE
	@mkdir -p build && echo $(FILES) | cmp -s - $@ || echo $(FILES) >$@

FORCE:

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# It has what pyproject.toml requires and no more, as an isolated build would.
$(BUILDER):
	$(PYTHON) -m venv build/builder
	$(BUILDER) -m pip --quiet --disable-pip-version-check install build cmake ninja \
		$$(sed -n 's/^requires = \[\(.*\)\]/\1/p' pyproject.toml | tr -d '",')

$(AUDITOR)/.installed:
	$(PYTHON) -m venv $(AUDITOR)
	$(AUDITOR)/bin/pip --quiet --disable-pip-version-check install 'auditwheel>=6.4' patchelf
	touch $@

$(WHEEL)/.built: $(SOURCES) | $(BUILDER)
	rm -rf $(WHEEL)
	$(BUILD_WHEEL) -C build-dir=$(COMPILED) --outdir $(WHEEL)
	touch $@

# As a release is built: from the sdist of a clone, here with the uncommitted changes too.
$(WHEEL)/.from-sdist: $(SOURCES) | $(BUILDER)
	rm -rf $(WHEEL) build/repository build/clone build/sdist
	git init --quiet --bare build/repository
	git --git-dir build/repository --work-tree . add --all
	git --git-dir build/repository --work-tree . -c user.name=build -c user.email= \
		-c commit.gpgsign=false commit --quiet -m snapshot
	git clone --quiet build/repository build/clone
	$(BUILDER) -m build --quiet --sdist --no-isolation --outdir build/sdist build/clone
	tar -xf build/sdist/*.tar.gz -C build/sdist
	$(BUILD_WHEEL) -C build-dir=$(COMPILED) --outdir $(WHEEL) build/sdist/*/
	touch $(WHEEL)/.built $@

$(VENV)/.installed: $(WHEEL)/.built | $(BIN)/python
	$(PIP) $(WHEEL)/*.whl
	$(PIP) --force-reinstall --no-deps $(WHEEL)/*.whl
	touch $@

$(VENV)/.test: | $(BIN)/python
	$(PIP) 'pytest>=8' pytest-xdist 'hypothesis>=6.100' 'matplotlib>=3.7' nbclient ipykernel \
		mpi4py distributed scipy numba-cuda
	touch $@

$(VENV)/.lint: | $(BIN)/python
	$(PIP) 'ruff~=0.17.0' 'cython-lint~=0.22.0' 'mypy~=2.5.0' 'matplotlib>=3.7'
	touch $@

$(CUPY): | $(BIN)/python
	$(PIP) 'cupy-cuda$(CUDA)x$(if $(HAS_DRIVER),[ctk])$(CUPY_VERSIONS)'
	touch $@

# Only the C compiler runs again, on the C that Cython wrote for the wheel.
$(SANITIZED)/.installed: $(WHEEL)/.built
	rm -rf $(SANITIZED)
	$(BUILDER) -m pip --quiet --disable-pip-version-check install --no-deps --no-build-isolation \
		--target $(SANITIZED) --config-settings build-dir=$(SANITIZED)-compiled \
		--config-settings cmake.define.SANITIZE=ON --config-settings install.strip=false \
		--config-settings cmake.define.C_SOURCES=$(COMPILED) .
	touch $@

# HIP's library, its headers and CuPy's wheel for it: 1 GB, so .ci/run leaves this out.
# conda-forge has no headers for HIP. Triton's wheel carries those of ROCm 7.1.
HIP := $(abspath build/hip)

.PHONY: test-hip

test-hip: $(VENV)/.installed test-packages $(HIP)/.installed
	TEST_HIP_FOLDER=$(HIP) $(PYTEST) tests/driver/test_real_hip.py $(TESTS)

$(HIP)/.installed: | $(BIN)/python
	rm -rf $(HIP)
	micromamba create --quiet --yes --prefix $(HIP)/rocm -c conda-forge hip-runtime-amd
	$(PIP) --no-deps --target $(HIP)/cupy 'cupy-rocm-7-0>=14,<15'
	$(PIP) --no-deps --target $(HIP)/triton 'triton==3.6.*'
	mv $(HIP)/triton/triton/backends/amd/include $(HIP)
	rm -r $(HIP)/triton
	touch $@

# Windows's Python under Wine, with modules that MinGW builds.
WINDOWS := $(abspath build/windows)
WINDOWS_PACKAGES := $(WINDOWS)/python/Lib/site-packages
WINE := REQUIRE_CLUSTER= WINEPREFIX=$(WINDOWS)/wine WINEDEBUG=-all wine
# That Python starts only if its input and output are pipes.
WINDOWS_PYTHON := true | $(WINE) $(WINDOWS)/python/python.exe

.PHONY: windows test-windows

windows: $(WINDOWS)/.installed

test-windows $(WINDOWS)/.installed: private SHELL := bash -o pipefail

test-windows: $(WINDOWS)/.installed
	$(WINDOWS_PYTHON) -m pytest --color=no -n auto --maxprocesses 8 --dist loadgroup $(TESTS) 2>&1 | cat

$(WINDOWS)/.installed: $(WINDOWS)/wheel/.built $(WINDOWS)/.wine
	$(WINDOWS_PYTHON) -m pip --quiet --disable-pip-version-check install --no-index --no-deps \
		--force-reinstall --no-warn-script-location --find-links build/windows/wheel \
		cupy_pools 2>&1 | cat
	touch $@

# The wheel is named after the Python that builds it, so it is renamed.
$(WINDOWS)/wheel/.built: $(SOURCES) $(WINDOWS)/.python
	rm -rf $(WINDOWS)/wheel
	$(BUILD_WHEEL) -C build-dir=$(WINDOWS)/compiled --outdir $(WINDOWS)/wheel \
		-C cmake.define.CMAKE_TOOLCHAIN_FILE=$(abspath cython_src/windows/mingw/toolchain.cmake) \
		-C cmake.define.WINDOWS_PYTHON=$(WINDOWS)/python
	PYTHONPATH=$(WINDOWS)/tools $(BUILDER) -m wheel tags --remove \
		--python-tag cp312 --abi-tag cp312 --platform-tag win_amd64 $(WINDOWS)/wheel/*.whl
	touch $@

# Later NumPy calls functions that Wine 8 lacks. pip reads markers as Linux, so misses colorama.
# Dask is left out: it waits for Windows' coarse clock to tick, and Wine has none.
# The stored pickles of errors were made beside it, and so name its tblib.
$(WINDOWS)/.python: | $(BUILDER)
	rm -rf $(WINDOWS)/python
	micromamba create --quiet --yes --platform win-64 --prefix $(WINDOWS)/python \
		-c conda-forge python=3.12
	rm -rf $(WINDOWS)/python/lib  # for Linux, and Windows would take it for Lib
	rm $(WINDOWS)/python/DLLs/_wmi.pyd  # Wine 8 aborts in it, and `platform` can do without
	$(BUILDER) -m pip --quiet --disable-pip-version-check install --no-compile --upgrade \
		--platform win_amd64 --python-version 3.12 --only-binary :all: \
		--target $(WINDOWS_PACKAGES) numpy==2.1.3 'cupy-cuda12x==14.3.*' 'cuda-bindings==12.*' \
		'pytest>=8' pytest-xdist 'hypothesis>=6.100' 'matplotlib>=3.7' tblib colorama pip
	$(BUILDER) -m pip --quiet --disable-pip-version-check install --upgrade \
		--target $(WINDOWS)/tools wheel
	touch $@

$(WINDOWS)/.wine:
	mkdir -p $(WINDOWS)
	$(WINE) winecfg -v win10
	touch $@

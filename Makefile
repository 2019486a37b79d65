# Every target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
CUDA ?= 12
VENV ?= .venv
CUPY_VERSIONS ?= >=13,<15

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet
SOURCES := pyproject.toml $(shell find cupy_pools cython_src -type f ! -name '*.pyc')
SANITIZED := $(VENV)/sanitized

.PHONY: demo test test-cupy13 test-installs guest-kernel lint sanitize benchmark clean

# CuPy compiles kernels at run time, so beside a driver it needs CUDA's libraries.
HAS_DRIVER := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
CUPY := $(VENV)/.cupy$(CUDA)$(if $(HAS_DRIVER),-ctk)

demo: $(VENV)/.installed $(if $(HAS_DRIVER),$(CUPY))
	$(BIN)/cupy-pools demo

test: $(VENV)/.installed $(VENV)/.test $(CUPY)
	$(BIN)/python -m pytest

test-cupy13:
	$(MAKE) test VENV=$(VENV)-cupy13 CUPY_VERSIONS='==13.6.*'

test-installs:
	PYTHON=$(PYTHON) tests/installs.sh

# A kernel for tests/guest, from Debian's archive. It is unpacked, not installed.
guest-kernel: build/guest/boot

build/guest/boot:
	mkdir -p build/guest
	cd build/guest && rm -f *.deb && apt-get download \
		$$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-/ {print $$2}')
	for package in build/guest/*.deb; do dpkg -x $$package build/guest && rm $$package; done

# The stubs leave out what only Cython uses.
lint: $(VENV)/.installed $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH=$(abspath $(BIN)):$$PATH cython-lint $$(find cython_src benchmarks -name '*.p[xy][dx]')
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest cupy_pools._native --mypy-config-file pyproject.toml \
		--ignore-missing-stub --ignore-disjoint-bases \
		--allowlist tests/stubtest_allowlist.txt --ignore-unused-allowlist

# Python leaks by design, so leaks are left to the pool's own check().
sanitize: $(SANITIZED)/.installed $(VENV)/.test $(CUPY)
	PYTHONPATH=$(abspath $(SANITIZED)) PYTHONMALLOC=malloc \
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
	ASAN_OPTIONS=detect_leaks=0:protect_shadow_gap=0:allocator_may_return_null=1 \
	$(BIN)/python -m pytest --capture=sys

benchmark: $(VENV)/.installed $(CUPY)
	$(BIN)/python benchmarks/engine.py
	$(BIN)/python benchmarks/sites.py
	$(BIN)/python benchmarks/host_memory.py
	$(if $(HAS_DRIVER),for name in allocators fit vmm lattice; do \
		$(BIN)/python benchmarks/$$name.py || exit; done)

clean:
	rm -rf $(VENV) $(VENV)-cupy13 build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/python
	$(PIP) install .
	touch $@

$(VENV)/.test: | $(BIN)/python
	$(PIP) install 'pytest>=8' 'hypothesis>=6.100' 'matplotlib>=3.7' nbclient ipykernel \
		mpi4py distributed
	touch $@

$(VENV)/.lint: | $(BIN)/python
	$(PIP) install 'ruff~=0.17.0' 'cython-lint~=0.22.0' 'mypy~=2.5.0' 'matplotlib>=3.7'
	touch $@

$(CUPY): | $(BIN)/python
	$(PIP) install 'cupy-cuda$(CUDA)x$(if $(HAS_DRIVER),[ctk])$(CUPY_VERSIONS)'
	touch $@

$(SANITIZED)/.installed: $(SOURCES) | $(VENV)/.installed
	rm -rf $(SANITIZED)
	$(PIP) install --no-deps --target $(SANITIZED) --config-settings cmake.define.SANITIZE=ON \
		--config-settings install.strip=false .
	touch $@

# `make test-arm` runs this from the checkout, and gives it BUILDER and COMPILED.
TESTS ?= tests/engine tests/linux tests/debug/test_host_guards.py tests/transfers \
	$(wildcard tests/pools/test_host_* tests/pools/test_numpy_* tests/pools/test_pinned_*)

SHELL := bash
HERE := tests/arm
ARM := $(abspath build/arm)
TOOLS := $(ARM)/tools
ROOT := $(ARM)/root
SITE := $(ROOT)/usr/lib/python3/dist-packages

ifneq ($(shell dpkg --print-architecture 2>/dev/null),amd64)
$(error test-arm needs Debian on x86-64. On an Arm machine, run `make test`)
endif

WITH_TOOLS := PATH="$(TOOLS)/usr/bin:$(abspath $(dir $(BUILDER))):$$PATH" \
	LD_LIBRARY_PATH=$(TOOLS)/usr/lib/x86_64-linux-gnu \
	BISON_PKGDATADIR=$(TOOLS)/usr/share/bison M4=$(TOOLS)/usr/bin/m4

.PHONY: test modules

# Two CPUs, so that pages are populated in parallel. They take turns on one core of the host.
test: $(ARM)/Image modules
	$(file >$(ROOT)/arguments,$(TESTS))
	rm -f $(ROOT)/passed
	install $(HERE)/init.sh $(ROOT)/init
	mkdir -p $(ROOT)/{checkout,dev}
	$(WITH_TOOLS) rsync -a --delete --exclude __pycache__ \
		pyproject.toml README.md benchmarks cupy_pools docs tests $(ROOT)/checkout
	$(WITH_TOOLS) qemu-system-aarch64 -machine virt -cpu neoverse-n1 -smp 2 -m 6G \
		-accel tcg,thread=single -nodefaults -display none -serial stdio -no-reboot \
		-fsdev local,id=root,path=$(ROOT),security_model=none \
		-device virtio-9p-device,fsdev=root,mount_tag=root -kernel $(ARM)/Image \
		-append "console=ttyAMA0 quiet panic=-1 hugepagesz=2M hugepages=8 init=/init rw \
			random.trust_bootloader=on \
			root=root rootfstype=9p rootflags=trans=virtio,cache=loose,msize=512000" </dev/null
	test -e $(ROOT)/passed

# Only the compilers run again, on what Cython wrote for the wheel.
modules: $(TOOLS)/.unpacked $(SITE)/.installed
	$(WITH_TOOLS) cmake -S cython_src -B $(ARM)/compiled -G Ninja -D C_SOURCES=$(COMPILED) \
		--toolchain $(abspath $(HERE))/toolchain.cmake -D CMAKE_POLICY_DEFAULT_CMP0190=NEW \
		-D CMAKE_BUILD_TYPE=Release
	$(WITH_TOOLS) cmake --build $(ARM)/compiled
	$(WITH_TOOLS) cmake --install $(ARM)/compiled --prefix $(SITE) >/dev/null
	mkdir -p $(SITE)/cupy_pools.dist-info  # the command line reads its version there
	sed -n 's/^version = "\(.*\)"/Version: \1/p' pyproject.toml >$(SITE)/cupy_pools.dist-info/METADATA

$(TOOLS)/.unpacked:
	$(HERE)/unpack.sh amd64 $(TOOLS) g++-aarch64-linux-gnu qemu-system-arm qemu-user rsync \
		linux-source bc bison flex
	touch $@

$(ROOT)/.unpacked:
	$(HERE)/unpack.sh arm64 $(ROOT) busybox python3 libpython3-dev libstdc++6
	touch $@

$(SITE)/.installed: $(ROOT)/.unpacked
	$(BUILDER) -m pip --quiet --disable-pip-version-check install --upgrade --target $(SITE) \
		--python-version $$(readlink $(ROOT)/usr/bin/python3 | sed s/python//) \
		--only-binary :all: --platform=manylinux{2014,_2_{17..28}}_aarch64 \
		'numpy>=2' 'cupy-cuda12x>=13,<15' 'pytest>=8' pytest-xdist 'hypothesis>=6.100'
	touch $@

# Debian has no kernel package with 64 KiB pages, so its source is configured for them.
KBUILD := $(WITH_TOOLS) $(MAKE) -s -C $(ARM)/linux ARCH=arm64 \
	CROSS_COMPILE=$(TOOLS)/usr/bin/aarch64-linux-gnu-

$(ARM)/linux/Makefile: | $(TOOLS)/.unpacked
	mkdir -p $(@D)
	$(WITH_TOOLS) tar -xf $(TOOLS)/usr/src/linux-source-*.tar.xz -C $(@D) --strip-components 1

$(ARM)/Image: $(HERE)/kernel.config | $(ARM)/linux/Makefile
	+$(KBUILD) allnoconfig KCONFIG_ALLCONFIG=$(abspath $<)
	@! grep ^CONFIG $< | grep -vxFf $(ARM)/linux/.config | sed 's/^/The kernel refused /' | grep .
	+$(KBUILD) Image
	cp $(ARM)/linux/arch/arm64/boot/Image $@

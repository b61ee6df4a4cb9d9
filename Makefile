# Every target does its own set-up. Python environments live in $(CACHE), outside the checkout.

CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/zwerm
PYTHON ?= python3
TARGET := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)
SEEDS ?= 10000
FAULTS ?= 200
MINUTES ?= 30
# Python test files that run side by side. They spend much of their time waiting.
JOBS ?= 3

PREFIX ?= $(if $(filter 0,$(shell id -u)),/usr/local,$(HOME)/.local)
ARCH := $(shell uname -m)
RELEASE := zwerm-$(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)-$(ARCH)
PROGRAMS := zwerm zwermd zwerm-torch
FUZZ ?= 30

# The oldest libraries that the programs of `make dist` run on: those of Debian 10 and RHEL 8.
GLIBC := 2.28
FLOORS := GLIBC_$(GLIBC) GLIBCXX_3.4.25 CXXABI_1.3.11 GCC_7.0.0
TRIPLE := $(ARCH)-unknown-linux-gnu
PORTABLE := $(TARGET)/$(TRIPLE)/release

# An environment is named for its requirements, so changing them makes a new one.
environment = $(CACHE)/python-$(1)-$(shell cksum < tests/requirements/$(1).txt | cut -d' ' -f1)
DEV := $(call environment,dev)
HIVEMIND := $(call environment,hivemind)
DIST := $(call environment,dist)

# The CUDA build where there is an NVIDIA driver. `make build TORCH=cuda` takes it anywhere.
TORCH ?= $(if $(wildcard /proc/driver/nvidia/version /usr/lib/wsl/lib/libcuda.so.1),cuda,cpu)
TORCH_PINS := agent/torch/libtorch-$(TORCH).txt
TORCH_CACHE := $(CACHE)/libtorch-$(TORCH)-$(shell cksum < $(TORCH_PINS) | cut -d' ' -f1)

export LIBTORCH := $(TORCH_CACHE)/packages/torch
export PYTHONPATH := $(CURDIR)/agent/python
export PYTHONPYCACHEPREFIX := $(CACHE)/bytecode
# Many container images set this, and every process would then compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

ON_RELEASE := env ZWERM_TEST_PROGRAMS=$(TARGET)/release \
    PYTHONPATH=$(PYTHONPATH):$(CURDIR)/tests/python $(DEV)/bin/python -u

PYTEST := ZWERM_TEST_PROGRAMS=$(TARGET)/debug $(DEV)/bin/pytest tests/python \
    --numprocesses $(JOBS) --dist loadgroup

need = command -v $(1) >/dev/null || { echo "error: $(1) is missing: $(2)" >&2; exit 1; }

.PHONY: demo build portable install dist check-install test test-quick test-rust test-python lint \
    format sim fuzz bench gpu-check faults soak screenshot rust python libtorch

demo: build
	@$(TARGET)/release/zwerm demo

build: rust libtorch
	cargo build --locked --release --workspace

# Zig compiles the C and links. The worker's C++ is left to GCC: see agent/torch/build.rs.
portable: rust libtorch $(DIST)/ready
	@$(call need,readelf,install binutils)
	PATH="$(DIST)/bin:$$PATH" ZWERM_PORTABLE=1 CXX_$(subst -,_,$(TRIPLE))=c++ CXXSTDLIB= \
	    cargo-zigbuild zigbuild --locked --release --target $(TRIPLE).$(GLIBC) $(addprefix -p ,$(PROGRAMS))
	$(DIST)/bin/python packaging/floors.py $(addprefix $(PORTABLE)/,$(PROGRAMS)) --floors $(FLOORS)

# Installs the programs of the folder $(1) under $(2), with their manuals and samples.
define install-tree
install -D -t "$(2)/bin" $(addprefix $(1)/,$(PROGRAMS))
install -D -m 644 -t "$(2)/share/zwerm" LICENSE $(addprefix assets/,agent.toml zwermd.service zwerm.sbatch)
install -D -m 644 -t "$(2)/share/zwerm/examples" agent/python/examples/*.py
cd "$(2)/share" && \
mkdir -p man/man1 bash-completion/completions zsh/site-functions fish/vendor_completions.d && \
../bin/zwerm man man/man1 && ../bin/zwermd man > man/man1/zwermd.1 && \
for program in zwerm zwermd; do \
    ../bin/$$program completions bash > bash-completion/completions/$$program && \
    ../bin/$$program completions zsh > zsh/site-functions/_$$program && \
    ../bin/$$program completions fish > fish/vendor_completions.d/$$program.fish || exit; \
done
endef

install: build
	$(call install-tree,$(TARGET)/release,$(DESTDIR)$(PREFIX))

# The tarball has the programs in bin, so its wheel is the pure one. That is built from a copy,
# since setuptools writes beside its source.
dist: TREE := $(TARGET)/dist/$(RELEASE)
dist: portable
	rm -rf $(TARGET)/dist
	$(call install-tree,$(PORTABLE),$(TREE))
	cp -r agent/python $(TARGET)/dist/python
	$(DIST)/bin/pip wheel --quiet --no-deps -w $(TREE)/share/zwerm $(TARGET)/dist/python
	$(DIST)/bin/python packaging/platform_wheel.py $(TREE)/share/zwerm/zwerm-*.whl $(TREE)/bin/* \
	    --platform manylinux_$(subst .,_,$(GLIBC))_$(ARCH) --out $(TARGET)/dist
	cd $(TARGET)/dist && tar --owner 0 --group 0 -czf $(RELEASE).tar.gz $(RELEASE) && rm -r $(RELEASE) python
	@printf 'wrote %s\n' $(TARGET)/dist/*

check-install: dist
	@$(call need,unshare,install util-linux)
	for source in $(TARGET)/dist/zwerm-*.whl $(TARGET)/dist/$(RELEASE).tar.gz $(CURDIR); do \
	    CARGO_TARGET_DIR=$(TARGET)/from-git unshare --map-root-user --mount \
	        tests/install/check.sh $$source $(CURDIR) $(CACHE) || exit; \
	done

test: test-rust test-python

test-rust: rust libtorch
	cargo test --locked --workspace

test-python: rust libtorch $(DEV)/ready
	cargo build --locked --workspace --all-targets
	$(PYTEST)

test-quick: rust libtorch $(DEV)/ready
	cargo build --locked --workspace --all-targets
	cargo test --locked --workspace --lib --bins
	$(PYTEST) -m quick

lint: rust $(DEV)/ready
	@$(call need,cargo-clippy,run 'rustup component add clippy')
	@$(call need,rustfmt,run 'rustup component add rustfmt')
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --features zwerm-torch/lint-only -- --deny warnings
	$(DEV)/bin/ruff check --no-cache
	$(DEV)/bin/ruff format --no-cache --check
	$(DEV)/bin/mypy --strict --cache-dir $(CACHE)/mypy agent/python/zwerm tests/gpu-check tests/lint packaging
	$(DEV)/bin/python tests/lint/imports.py $(wildcard agent/*/src shared/*/src) console/src tests/src agent/python/zwerm

format: rust $(DEV)/ready
	cargo fmt --all
	$(DEV)/bin/ruff check --no-cache --fix-only
	$(DEV)/bin/ruff format --no-cache

# `make sim SEED=17 ONLY=sharing` replays one seed and prints its events.
sim: build
	$(TARGET)/release/zwerm-sim $(if $(SEED),--replay $(SEED),--seeds $(SEEDS)) \
	    $(if $(ONLY),--only $(ONLY))

fuzz: rust libtorch
	ZWERM_FUZZ=$(FUZZ) cargo test --locked --workspace fuzz::

# `make bench PARTS=links` runs one part.
# hivemind reaches out to the network by default, so all runs in a namespace with only loopback.
bench: build $(DEV)/ready $(HIVEMIND)/ready
	@$(call need,unshare,install util-linux)
	@$(call need,ip,install iproute2)
	$(if $(filter serving,$(or $(PARTS),serving)), \
	    $(ON_RELEASE) -c 'from serving import models; models.published(models.SMOL)')
	HF_HUB_OFFLINE=1 unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh \
	    $(ON_RELEASE) tests/bench/run.py $(HIVEMIND)/bin/python $(PARTS)

# One archive for a GPU host: see docs/gpu.md.
gpu-check: build
	rm -rf $(TARGET)/gpu-check
	tests/gpu-check/pack.sh $(TARGET)/release $(TARGET)/gpu-check
	mkdir -p target
	tar --owner 0 --group 0 -czf target/gpu-check.tar.gz -C $(TARGET)/gpu-check run gpu-check
	@echo "wrote target/gpu-check.tar.gz"

faults: build $(DEV)/ready
	$(ON_RELEASE) tests/bench/faults.py $(FAULTS) $(SEED)

soak: build $(DEV)/ready
	$(ON_RELEASE) tests/soak/run.py $(MINUTES) $(SEED)

screenshot: build $(DEV)/ready
	$(ON_RELEASE) assets/screenshot.py $(TARGET)/release/zwerm assets

rust:
	@$(call need,cargo,install Rust 1.95 or later from https://rustup.rs)
	@$(call need,cc,install a C compiler; on Debian that is the package build-essential)

libtorch: $(TORCH_CACHE)/ready
	@$(call need,c++,install a C++ compiler; on Debian that is the package build-essential)

$(TORCH_CACHE)/ready: | python
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile --target $(@D)/packages \
	    $(if $(filter cpu,$(TORCH)),--no-deps) --requirement $(TORCH_PINS)
	touch $@

python:
	@$(call need,$(PYTHON),install Python 3.11 or later)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	    { echo "error: $(PYTHON) is older than 3.11: give another with PYTHON=" >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || \
	    { echo "error: Python's venv is missing: on Debian that is the package python3-venv" >&2; exit 1; }

$(DEV)/ready: REQUIREMENTS := tests/requirements/dev.txt
$(HIVEMIND)/ready: REQUIREMENTS := tests/requirements/hivemind.txt
$(DIST)/ready: REQUIREMENTS := tests/requirements/dist.txt
$(DEV)/ready $(HIVEMIND)/ready $(DIST)/ready: | python
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $(REQUIREMENTS)
	touch $@

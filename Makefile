# `make test` runs every check and test, and `make demo` serves three sessions on a test cluster.
# docs/testing.md describes the other targets and the variables.

CARGO ?= cargo
# A release build would add a quarter of an hour to a first `make test`.
PROFILE ?= dev
# Extra arguments for pytest, such as -k or -x.
PYTEST_ARGS ?=
# The tests spend most of their time waiting, so there are more workers than cores.
WORKERS ?= 6
CLUSTER_TESTS ?= tests/e2e
BENCH_ARGS ?=
CHAOS_ARGS ?=
FUZZ_ARGS ?=

BIN_DIR ?= $(abspath $(or $(CARGO_TARGET_DIR),target))/$(shell rustc --print host-tuple 2>/dev/null)/$(PROFILE:dev=debug)
export BIN_DIR PROFILE

CARGO_FLAGS = --locked --workspace --profile $(PROFILE)
# The commit of version 0.1.0, which tests/e2e/test_upgrade.py upgrades from.
FIRST_RELEASE := 8b5ecab4b01336f830a220b2553410a5fd6439ee
# A patch release of the oldest minor version that the chart allows.
MINIMUM_KUBERNETES := 1.33.4
CHART := charts/sandbox-operator
CLUSTER := tests/cluster/cluster
WITH_TOOLS := scripts/with-tools
PYTEST := pytest --numprocesses $(WORKERS) $(PYTEST_ARGS)

SHELL := bash
MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.DEFAULT_GOAL := help
.PHONY: help test demo setup setup-cluster build generate format lint lint-rust lint-shell lint-python lint-chart \
	lint-workflows lint-dependencies lint-layers lint-generated test-cargo-install test-rust test-python test-cluster \
	check-history cluster-up cluster-baseline cluster-stock-images cluster-gvisor cluster-down bench chaos fuzz \
	test-compiled-image test-minimum-kubernetes

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-24s %s\n", $$1, $$2 }' Makefile

test: setup-cluster check-history lint test-rust test-python ## Install the tools, then run every check, every test and the demo
	@$(CLUSTER) down
	@trap '$(CLUSTER) down' EXIT; trap 'exit 130' INT TERM; $(MAKE) test-cluster demo
	@$(MAKE) test-cargo-install

demo: cluster-up ## Run three sessions on a test cluster, and leave it up
	@$(CLUSTER) exec python tests/demo.py

bench: PROFILE = release
bench: setup build ## Benchmark this project against the official workers
	PYTHONPATH=tests $(WITH_TOOLS) python -m bench $(BENCH_ARGS)

chaos: cluster-up ## Run sessions under random faults, and leave the cluster up
	$(CLUSTER) exec python -m chaos $(CHAOS_ARGS)

fuzz: ## Fuzz the parsers of untrusted input
	fuzz/run $(FUZZ_ARGS)

setup: ## Install the tools and Python packages that the checks need
	@scripts/setup

setup-cluster: ## Like setup, and also check that this machine can run the test cluster
	@scripts/setup --cluster

# --examples enables the features of the dev-dependencies, so that
# `cargo test` finds every dependency already compiled.
build: ## Compile the binaries
	$(CARGO) build $(CARGO_FLAGS) --bins --examples

generate: setup build ## Regenerate crds/, deploy/, the chart's CRDs and values schema, and docs/reference.md
	scripts/generate

format: setup ## Format the Rust and Python sources
	$(CARGO) fmt --all
	$(WITH_TOOLS) ruff format .

lint: lint-shell lint-python lint-chart lint-workflows lint-dependencies lint-layers lint-rust lint-generated ## Run every static check

# Clippy uses the same profile as `build`, so that build scripts and macros are compiled once for both.
lint-rust:
	$(CARGO) fmt --all --check
	$(CARGO) clippy $(CARGO_FLAGS) --all-targets -- --deny warnings

lint-shell: setup
	grep -rlE '^(#!.*\b(ba)?sh$$|# shellcheck shell=)' --exclude-dir=node_modules --exclude-dir=fixtures \
		.ci deploy fuzz/run operator/src scripts tests tool-server/src \
		| xargs $(WITH_TOOLS) shellcheck --external-sources

lint-python: setup
	$(WITH_TOOLS) ruff check .
	$(WITH_TOOLS) ruff format --check .
	$(WITH_TOOLS) mypy

lint-chart: setup
	$(WITH_TOOLS) helm lint --strict --quiet $(CHART)

lint-workflows: setup
	$(WITH_TOOLS) actionlint .github/workflows/*.yaml

# The advisory check needs network access, so .github/workflows/advisories.yaml runs it instead.
lint-dependencies: setup
	$(WITH_TOOLS) cargo-deny --locked check licenses bans sources

lint-layers: setup
	$(CARGO) metadata --locked --format-version 1 --filter-platform host-tuple | $(WITH_TOOLS) python -m scripts.layers

lint-generated: setup build
	scripts/generate --check

test-rust: ## Run the Rust tests
	$(CARGO) test $(CARGO_FLAGS)

test-python: setup build ## Run the Python suites that need no cluster
	$(WITH_TOOLS) $(PYTEST) tests scripts/tests --ignore tests/e2e

# The tests run the plugin on the host, so they need the host build with either backend.
test-cluster: setup-cluster build cluster-baseline cluster-stock-images cluster-gvisor ## Run the end-to-end suite, and leave the cluster up
	$(CLUSTER) exec $(PYTEST) $(CLUSTER_TESTS)

test-minimum-kubernetes: setup-cluster ## Run the end-to-end suite on the oldest supported Kubernetes, in a new cluster
	@$(CLUSTER) down
	@trap '$(CLUSTER) down' EXIT; trap 'exit 130' INT TERM; KUBERNETES_VERSION=$(MINIMUM_KUBERNETES) $(MAKE) test-cluster

test-compiled-image: setup-cluster ## Build the operator image from source, as `docker build` does, and leave the cluster up
	@$(CLUSTER) up
	@CARGO=$(CARGO) $(CLUSTER) compiled-image

test-cargo-install: setup ## Check that `cargo install` from a Git URL produces static binaries
	CARGO=$(CARGO) scripts/check-cargo-install

# The kind backend compiles inside Docker, so it skips the host build.
cluster-up: setup-cluster ## Start the test cluster unless it is running, and load the current images
	@[ "$$($(CLUSTER) backend)" = kind ] || $(MAKE) build
	@$(CLUSTER) up
	@$(CLUSTER) images

cluster-baseline: check-history cluster-up ## Like cluster-up, and also build and load the first release, for the upgrade test
	@CARGO=$(CARGO) $(CLUSTER) baseline $(FIRST_RELEASE)

cluster-stock-images: cluster-up ## Like cluster-up, and also build and load the images that mimic official ones
	@$(CLUSTER) stock-images

cluster-gvisor: cluster-up ## Like cluster-up, and also export runsc and the images, for the tests of gVisor
	@$(CLUSTER) gvisor

check-history:
	@source scripts/lib.sh && resolve_commit $(FIRST_RELEASE) >/dev/null

cluster-down: ## Remove the test cluster
	@$(CLUSTER) down

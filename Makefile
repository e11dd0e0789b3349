# scripts/setup says what it installs, and does nothing when that is there.
export PATH := $(CURDIR)/.tools/python/bin:$(PATH):$(CURDIR)/.tools/bin:$(CURDIR)/.tools/deno/bin

RUNS ?= 3
SEED ?= 1
SEEDS ?= 1
HOURS ?= 0.25
MINUTES ?= 3
CASES ?= 5000000

RELEASE := EBB_BINARY=$(CURDIR)/target/release/ebb
SCRIPTS := kv-gateway/src/console/console.js
PIP := pip -q --disable-pip-version-check

.PHONY: setup setup-tests build run dist wheel test lint api-image bench faults simulator sim planted fuzz

setup:
	@scripts/setup

setup-tests:
	@scripts/setup tests

build: setup
	cargo build --release --locked --package kv-cli

run: build
	@target/release/ebb dev

dist: setup
	@scripts/dist

wheel: setup-tests
	$(PIP) wheel --no-deps --no-build-isolation --wheel-dir dist ./clients/python

test: setup-tests
	@# The cluster tests mostly wait, so more of them run at once than there are cores.
	cargo test --workspace --locked -- --test-threads 4

lint: setup-tests
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo clippy --workspace --all-targets --locked --features planted-bugs -- -D warnings
	buf lint
	buf breaking --against proto/released.binpb
	deno fmt -q --check $(SCRIPTS) && deno lint -q $(SCRIPTS) && deno check -q $(SCRIPTS)
	ruff format --check clients examples
	ruff check clients examples
	$(PIP) install --no-deps --no-build-isolation --upgrade --target target/python ./clients/python
	mypy --package ebb
	mypy clients/python/build_stubs.py examples/python/*.py

# Run this with each release: no later API may break the image.
api-image: setup
	buf build --exclude-source-info -o proto/released.binpb

# ONLY names parts, such as serving; `target/release/bench --help` lists them.
bench: setup-tests
	cargo build --release --locked --package kv-cli --package ebb-tests --bin ebb --bin bench
	$(RELEASE) target/release/bench --runs $(RUNS) $(ONLY)

faults: build
	$(RELEASE) cargo run --locked --bin faults -- \
		--seed $(SEED) --seeds $(SEEDS) --at-once $(or $(AT_ONCE),1) --minutes $(MINUTES)

# The planted bugs are off unless one is named.
simulator: setup
	cargo build --profile sim --locked --package ebb-sim --features planted-bugs

# AT_ONCE seeds run side by side; by default, one for each core.
sim: simulator
	target/sim/sim --seed $(SEED) --hours $(HOURS) $(if $(AT_ONCE),--at-once $(AT_ONCE))

# ONLY names bugs. Each has two hours to be caught in.
planted: simulator
	target/sim/sim --seed $(SEED) --hours 2 --planted $(ONLY)

fuzz: setup
	FUZZ_SEED=$(SEED) FUZZ_CASES=$(CASES) cargo test --workspace --locked --lib fuzz

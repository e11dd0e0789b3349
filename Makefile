# scripts/setup says what it installs, and does nothing when that is there.
export PATH := $(PATH):$(CURDIR)/.tools/bin

.PHONY: setup build run test lint measure

setup:
	@scripts/setup

build: setup
	cargo build --release --locked --bin ebb

run: build
	@target/release/ebb dev

test: setup
	@# The cluster tests mostly wait, so more of them run at once than there are cores.
	cargo test --workspace --locked -- --test-threads 4

lint: setup
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	buf lint

measure: build
	EBB_BINARY=$(CURDIR)/target/release/ebb cargo run --locked --bin measure -- $(ONLY)

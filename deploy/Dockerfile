# From the repository's root: docker build -f deploy/Dockerfile -t ebb:0.1.0 .
FROM rust:1.95-bookworm AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends libclang-dev g++ \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
# The caches spare later builds the compiling of RocksDB.
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked --package kv-cli \
    && install target/release/ebb /usr/local/bin/ebb

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libstdc++6 \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /var/lib/ebb
COPY --from=build /usr/local/bin/ebb /usr/local/bin/ebb
# A number, because Kubernetes cannot check runAsNonRoot against a name.
USER 10001:10001
WORKDIR /var/lib/ebb
EXPOSE 7700 7701 7702
ENTRYPOINT ["ebb"]
CMD ["serve"]

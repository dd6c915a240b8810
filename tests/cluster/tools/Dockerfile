# Images that only the local backend builds, selected with --target.

ARG BASE_IMAGE=debian:trixie-slim

FROM ${BASE_IMAGE} AS gvisor
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends runsc

# A stand-in for the official Rust image, with its directories. The context holds a toolchain and the vendored crates.
FROM ${BASE_IMAGE} AS rust
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends g++ gcc libc6-dev make
COPY toolchain /usr/local/rust
COPY vendor /usr/local/vendor
COPY config.toml /usr/local/cargo/
ENV CARGO_HOME=/usr/local/cargo PATH=/usr/local/rust/bin:$PATH

# Three images, selected with --target: operator (the default), sandbox and simulator.

ARG RUST_IMAGE=rust:1.100-trixie
ARG BASE_IMAGE=debian:trixie-slim
ARG NODE_IMAGE=node:26-trixie-slim
ARG UV_IMAGE=ghcr.io/astral-sh/uv:0.13
# "compiled" builds the binaries here; "prebuilt" copies static binaries from dist/ in the build context.
ARG BINARIES=compiled

FROM ${RUST_IMAGE} AS compiled
ARG PROFILE=release
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/src/target,sharing=locked \
    cargo build --locked --workspace --bins --profile "${PROFILE}" \
    && cd "target/$(rustc --print host-tuple)/$(echo "${PROFILE}" | sed 's/^dev$/debug/')" \
    && mkdir /dist \
    && cp sandbox-operator sandbox-runner agents-simulator /dist/

FROM scratch AS prebuilt
COPY dist/ /dist/

FROM ${BINARIES} AS binaries

FROM ${BASE_IMAGE} AS base

# The binaries link glibc statically, so the images must include its licence.
FROM scratch AS static
COPY LICENSE NOTICE /licenses/
COPY --from=base /usr/share/doc/libc6/copyright /usr/share/common-licenses/LGPL-2.1 /licenses/glibc/
USER 1000:1000

FROM ${NODE_IMAGE} AS node-files

FROM ${UV_IMAGE} AS uv-files

# The operator starts this image without a seed container. So it must have a passwd entry for uid 1000, with a full name
# for Git, and no file in /home/agent or /workspace. Without profile scripts, a shell starts no second process.
FROM base AS sandbox
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl file gcc git jq libatomic1 libc6-dev make openssh-client patch procps \
        python-is-python3 python3 python3-dev python3-pip python3-venv ripgrep unzip xz-utils zip \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* /etc/bash.bashrc /etc/profile.d/* \
    && useradd --uid 1000 --user-group --no-create-home --comment Agent --shell /bin/bash agent \
    && install -d -o agent -g agent /home/agent /workspace /mnt/memory
COPY --from=node-files /usr/local /usr/local
COPY --from=uv-files /uv /uvx /usr/local/bin/
# The root file system is read-only, so pip installs into the home directory, which Debian's pip refuses
# by default. A volume's top directory is owned by root, and git refuses such a repository by default.
RUN printf '[global]\nbreak-system-packages = true\n' >/etc/pip.conf \
    && git config --system safe.directory '*'
ENV HOME=/home/agent \
    LANG=C.UTF-8 \
    PATH=/home/agent/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
USER 1000:1000
WORKDIR /workspace
CMD ["/bin/bash"]

FROM static AS simulator
COPY --from=binaries /dist/agents-simulator /
ENTRYPOINT ["/agents-simulator"]

FROM static AS operator
COPY --from=binaries /dist/sandbox-operator /dist/sandbox-runner /
ENTRYPOINT ["/sandbox-operator"]

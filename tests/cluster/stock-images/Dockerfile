# Images with the users, variables and directories of popular official ones, selected with --target.
# Their toolchains are Debian's where possible, so that the local backend can build them without a registry.

ARG BASE_IMAGE=debian:trixie-slim
ARG NODE_IMAGE=node:26-trixie-slim
ARG CONDA_IMAGE=condaforge/miniforge3:latest

FROM ${NODE_IMAGE} AS node-files

FROM ${CONDA_IMAGE} AS conda-files

# As in the official images, uid 1000 has no passwd entry unless a stage adds one.
FROM ${BASE_IMAGE} AS common
RUN printf '%s\n' '#!/bin/sh -e' 'apt-get update' \
        'DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "$@"' \
        'rm -rf /var/lib/apt/lists/* /var/cache/apt/*' >/usr/sbin/install-packages \
    && chmod +x /usr/sbin/install-packages \
    && install-packages git libatomic1 openssh-client

FROM common AS python
RUN install-packages python3-pip python3-venv \
    && rm /usr/lib/python3*/EXTERNALLY-MANAGED \
    && ln -s /usr/bin/python3 /usr/local/bin/python

FROM common AS node
RUN groupadd --gid 1000 node && useradd --uid 1000 --gid node --shell /bin/bash --create-home node
COPY --from=node-files /usr/local /usr/local

FROM common AS rust
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
RUN install-packages cargo gcc libc6-dev \
    && mkdir -p $RUSTUP_HOME $CARGO_HOME/bin \
    && ln -s /usr/bin/cargo /usr/bin/rustc $CARGO_HOME/bin \
    && printf '[alias]\nimage-alias = "version"\n' >$CARGO_HOME/config.toml \
    && chmod -R a+w $RUSTUP_HOME $CARGO_HOME

FROM common AS go
ENV GOTOOLCHAIN=local GOPATH=/go PATH=/go/bin:/usr/local/go/bin:$PATH
RUN install-packages golang-go \
    && ln -s /usr/lib/go /usr/local/go \
    && mkdir -p $GOPATH/src $GOPATH/bin \
    && chmod -R 1777 $GOPATH
WORKDIR $GOPATH

FROM common AS conda
ENV CONDA_DIR=/opt/conda PATH=/opt/conda/bin:$PATH
COPY --from=conda-files /opt/conda /opt/conda
RUN echo ". $CONDA_DIR/etc/profile.d/conda.sh && conda activate base" >>/etc/skel/.bashrc

# A team's own image: its user has another ID, tools in the home directory, and a project in /workspace.
FROM common AS workstation
RUN install-packages ruby \
    && useradd --uid 1001 --create-home developer \
    && mkdir -p /opt/sdk/bin /opt/image/bin /home/developer/tools /workspace/project \
    && for path in /opt/sdk/bin/sdk-tool /opt/image/bin/image-tool /home/developer/tools/home-tool; do \
        printf '#!/bin/sh\necho %s\n' "${path##*/}" >"$path" && chmod +x "$path"; \
    done \
    && echo 'export PATH=/opt/sdk/bin:/usr/bin:/bin SDK_MODE=profile SDK_REGION=profile' >/etc/profile.d/sdk.sh \
    && echo 'PATH=$HOME/tools:$PATH; switch_version() { echo "version $1"; }' >>/home/developer/.bashrc \
    && yes | head --bytes 24M >/home/developer/large \
    && echo image >/workspace/project/notes.txt \
    && install --mode 600 /dev/null /workspace/project/unreadable \
    && chmod 755 /home/developer
ENV PATH=/opt/image/bin:$PATH
USER developer

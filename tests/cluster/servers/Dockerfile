# Stock servers for the cluster tests: Squid as a forward proxy, and rclone as S3-compatible storage.

ARG BASE_IMAGE=debian:trixie-slim
# Debian's rclone is too old to serve S3. "released" takes it from its own image, and "prebuilt" from the context.
ARG RCLONE=released

FROM docker.io/rclone/rclone:1.73 AS released

FROM scratch AS prebuilt
COPY rclone /usr/local/bin/

FROM ${RCLONE} AS rclone

FROM ${BASE_IMAGE}
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends squid \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
COPY --from=rclone /usr/local/bin/rclone /usr/local/bin/
USER 1000:1000

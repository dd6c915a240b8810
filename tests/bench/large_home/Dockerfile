# The sandbox image with 180 MB in its home directory: 100 directories of 100 files.

ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN for index in $(seq 100); do \
        mkdir "/home/agent/$index" && head --bytes 1800000 /dev/urandom | split --bytes 18000 - "/home/agent/$index/"; \
    done

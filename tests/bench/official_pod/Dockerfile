# The sandbox image with the official Python worker, which the benchmark starts in Pods.

ARG BASE_IMAGE
FROM ${BASE_IMAGE}
USER 0
COPY wheels /wheels
RUN pip install --no-index --no-cache-dir --find-links /wheels --target /opt/worker anthropic
COPY official_worker.py /opt/worker/
USER 1000:1000

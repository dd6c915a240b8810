# The sandbox image with libraries for tables, spreadsheets and charts. Build it, and name it in spec.image or in a profile:
#
#   docker build --push --build-arg BASE_IMAGE=$repository-sandbox:0.1.0 --tag $repository-data:1 deploy/examples/data-image

ARG BASE_IMAGE=registry.example.com/sandbox-operator-sandbox:0.1.0
FROM ${BASE_IMAGE}
# As root, pip installs into /usr/local. Packages in the home directory would be copied into every new workspace.
USER root
RUN pip install --no-cache-dir --only-binary :all: 'matplotlib==3.11.*' 'openpyxl==3.1.*' 'pandas==3.1.*'
USER 1000:1000

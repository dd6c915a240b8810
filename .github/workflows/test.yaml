name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  linux:
    name: make ${{ matrix.targets }}
    runs-on: ubuntu-24.04
    # The cluster job compiles three times: on the host, in Docker, and the first release in Docker.
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        # Together, these targets are equivalent to `make test`.
        targets: [lint test-rust test-python, test-cluster demo, test-cargo-install]
    env:
      CLUSTER_BACKEND: kind
      TARGETS: ${{ matrix.targets }}
    steps:
      - uses: actions/checkout@v7
        with:
          # The upgrade test builds the first release from the history.
          fetch-depth: 0
      - uses: ./.github/actions/rust
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # scripts/setup downloads Prometheus with apt-get, which needs current package lists.
      - run: sudo apt-get update
      # Some tests of the tool server create a user namespace.
      - run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      # The node's Pods share one user's inotify limits, whose defaults cause "too many open files" in kind.
      - run: sudo sysctl -w fs.inotify.max_user_instances=512 fs.inotify.max_user_watches=524288
      # The builds and images of the cluster job may not fit beside these preinstalled SDKs.
      - if: contains(matrix.targets, 'test-cluster')
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: xargs make <<<"$TARGETS"

  plugin:
    name: the plugin on macOS
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/rust
      - run: cargo test --locked --package sandbox-operator --lib cli

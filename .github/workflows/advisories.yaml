name: advisories

on:
  schedule:
    - cron: "17 5 * * 1"
  pull_request:
    paths: [Cargo.lock, deny.toml]
  workflow_call:

permissions:
  contents: read

jobs:
  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/rust
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          environment-name: deny
          create-args: cargo-deny=0.19
      - run: micromamba run --name deny cargo-deny --locked check advisories

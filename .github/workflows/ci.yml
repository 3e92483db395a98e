name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    # .ci/run installs Debian's packages. Tests kill processes, and an init must reap what those leave behind.
    container:
      image: debian:bookworm
      options: --init
    steps:
      - run: apt-get update -qq && apt-get install -y -qq --no-install-recommends bzip2 ca-certificates git
      - uses: actions/checkout@v4
        with:
          # The tests install the first release from its commit.
          fetch-depth: 0
      - run: git config --global --add safe.directory "*"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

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
    # The tests install Debian 12's packages, and boot its kernels.
    container:
      image: golang:1.26-bookworm
      options: --init --ulimit memlock=-1
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      # The checkout belongs to the runner's user, and the container runs as root.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  vulnerabilities:
    runs-on: ubuntu-latest
    container: golang:1.26-bookworm
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - run: go run golang.org/x/vuln/cmd/govulncheck@v1.10.0 ./...
        env:
          GOFLAGS: -buildvcs=false

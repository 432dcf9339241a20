name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The compatibility tests run the first release from git's history.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Let the dashboard's tests use the runner's Chrome
        run: command -v chromium || sudo ln -s "$(command -v google-chrome)" /usr/local/bin/chromium
      - run: sudo apt-get -qq update && sudo apt-get -qq install pgbouncer
      - run: .ci/run

name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: ${{ matrix.target }} on Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: test, python: "3.10" }
          - { target: test, python: "3.14" }
          - { target: test-processes, python: "3.10" }
          # ModelOpt and the newest vLLM need Python 3.11.
          - { target: test-vllm, python: "3.11" }
          - { target: test-sglang, python: "3.11" }
          - { target: test-hub, python: "3.11" }
    steps:
      - name: Make room for torch, which brings CUDA's libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.target }}

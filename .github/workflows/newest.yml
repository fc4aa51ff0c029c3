# Shows what the next release of a library will break, before the bounds in pyproject.toml are raised.
name: newest

on:
  schedule:
    - cron: "23 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Remove the upper bounds
        run: sed -E -i 's/,<[0-9.]+"/"/g' pyproject.toml
      - run: make constraints && git diff constraints.txt && make test
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

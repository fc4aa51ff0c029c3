PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test export docs

demo: .venv/.runtime
	$(BIN)/ltmed compare phantom --methods core --seeds 1

# Each worker gets one thread: workers that compete for cores with several are many times slower.
test: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python tests/check_export.py
	LTMED_CACHE=off OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

# Starts from nothing, because nbdev leaves the module of a renamed notebook behind.
export: .venv/.development
	rm -rf ltmed
	$(BIN)/nbdev-export

# Needs Quarto on the PATH. The README lies one folder above the notebooks that it links to.
docs: .venv/.development
	$(BIN)/nbdev-readme
	sed -E 's|\]\(([a-z_/]+\.ipynb)\)|](nbs/\1)|g' README.md > README.tmp && mv README.tmp README.md
	$(BIN)/nbdev-docs
	$(BIN)/python tests/check_links.py _docs

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.development: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/.runtime

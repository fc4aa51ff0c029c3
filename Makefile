VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# A deprecated call fails a notebook, as it fails a test. fastai makes some itself, and so do torch's `__array*` methods.
EXEMPT := ignore:::fastcore.xtras,ignore:::fastai.tabular.core,ignore:::fastai.learner,ignore:__array
STRICT := error::DeprecationWarning,error::FutureWarning,$(EXEMPT)
IS_THAT_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")' 2>/dev/null

.PHONY: demo test export docs constraints

demo: .venv/.runtime
	$(BIN)/ltmed compare phantom --methods core --seeds 1

# Each worker gets one thread: workers that compete for cores with several are many times slower.
test: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python tests/check_export.py
	LTMED_CACHE=off OMP_NUM_THREADS=1 PYTHONWARNINGS=$(STRICT) $(BIN)/nbdev-test --n-workers 2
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

# Records the newest versions that pyproject.toml allows. A label such as +cpu would tie them to one package index.
constraints:
	rm -f .venv/pyvenv.cfg
	$(MAKE) .venv/.development INSTALL='$(BIN)/python -m pip install --quiet'
	$(BIN)/python -m pip list --format freeze --exclude ltmed --exclude pip > .venv/versions.txt
	{ echo '# The versions that the tests pass with. `make constraints` writes this file.'; \
	  sed 's/+.*//' .venv/versions.txt; } > constraints.txt

# An environment of another Python is built again.
ifneq ($(shell $(BIN)/python $(IS_THAT_VERSION) && echo yes),yes)
.PHONY: .venv/pyvenv.cfg
endif
.venv/pyvenv.cfg:
	@$(PYTHON) $(IS_THAT_VERSION) || { \
	  echo "ltmed needs Python $(VERSION), and '$(PYTHON)' is missing or another version."; \
	  echo "Get it with 'uv python install $(VERSION)', with 'pyenv install $(VERSION)' or from python.org."; \
	  echo "If it has another name, run make with PYTHON=/path/to/python."; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/.runtime: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) --editable .
	touch $@

.venv/.development: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.runtime

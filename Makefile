PYTHON ?= $(if $(filter Windows_NT,$(OS)),python,python3)
VENV ?= .venv
# A requirement to install first, such as TORCH=torch==2.13.0; by default pip picks.
TORCH ?= torch
BIN = $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
# With an older Python, pip would fail with a message about something else.
CHECK_PYTHON = import sys; sys.version_info >= (3, 10) or sys.exit( \
  "pyg_hetero_ext needs Python 3.10 or later, but %s is Python %d.%d.\n" \
  "Install a newer one (on a Mac: brew install python@3.12), then run: " \
  "make $(or $(MAKECMDGOALS),demo) PYTHON=python3.12" % ((sys.executable,) + sys.version_info[:2]))

.PHONY: demo test lint benchmark wheel-check

demo: $(VENV)/.base
	$(BIN)/python -m pyg_hetero_ext

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.rdf
	$(BIN)/python -m benchmarks $(ARGS)

# Installs the built wheel, then the last commit by git URL, and runs each away from the checkout.
wheel-check: $(VENV)/.base
	set -e; out=$$(mktemp -d); trap 'rm -rf "$$out"' EXIT; python=$(abspath $(BIN))/python; \
	$$python -m pip wheel -q --no-deps -w "$$out" .; cd "$$out"; export NUMBA_CACHE_DIR="$$out/numba"; \
	for source in "$$out"/*.whl "git+file://$(CURDIR)"; do \
	  rm -rf site; $$python -m pip install -q --no-deps --target site "$$source"; \
	  test -f site/pyg_hetero_ext/py.typed; \
	  (cd site && $$python -c "import pyg_hetero_ext as p, os; assert os.path.samefile(p.__path__[0], 'pyg_hetero_ext')" \
	    && $$python -m pyg_hetero_ext); \
	done

$(VENV)/.base: pyproject.toml
	@$(PYTHON) -c '$(CHECK_PYTHON)'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install "$(TORCH)" -e .
	touch $@

$(VENV)/.%: $(VENV)/.base
	$(BIN)/python -m pip install -e ".[$*]"
	touch $@

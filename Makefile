PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Idle threads of PyTorch and BLAS would otherwise spin on the cores that other workers need.
PYTEST = OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest --quiet --dist loadfile
QUICK_TESTS = tabpg tests/test_conformance.py tests/models tests/formats/test_saving.py

.PHONY: demo test test-peers test-newest lint figures bench

demo: $(VENV)/.base
	mkdir -p out
	$(BIN)/tabpg compare short-corridor --plot out/demo.png
	@echo "The plot is in out/demo.png"

test: $(VENV)/.test
	$(PYTEST) --numprocesses auto --maxprocesses 4

test-peers: $(VENV)/.peers
	$(PYTEST) --numprocesses 2 -m peers

# The quick tests, with the newest dependencies. Give it the newest Python that Numba supports.
test-newest:
	$(PYTHON) -m venv --clear $(VENV)-newest
	$(VENV)-newest/bin/python -m pip install --quiet --editable ".[gymnasium]" hypothesis pytest
	$(VENV)-newest/bin/pytest --quiet $(QUICK_TESTS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

figures: $(VENV)/.base
	$(BIN)/python -m analysis --out out/figures $(ARGS)

bench: $(VENV)/.peers
	$(BIN)/python -m analysis.benchmarks $(ARGS)

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'tabpg needs Python 3.11+')"
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable ".[gymnasium]"
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(INSTALL) --editable ".[test]"
	touch $@

$(VENV)/.lint $(VENV)/.peers: $(VENV)/.%: $(VENV)/.test
	$(INSTALL) --editable ".[$*]"
	touch $@

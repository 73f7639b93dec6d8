PYTHON ?= python3
BIN := .venv/bin

# pip compiles nothing, to keep the install short; modules are compiled when first used, and that has to be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test gpu-check

demo: .venv/.ready
	$(BIN)/snugpack demo

test: .venv/.ready-to-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

# Uses whatever Python is active, and installs nothing.
gpu-check:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu_check

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable .
	$(BIN)/snugpack --help > /dev/null
	touch $@

.venv/.ready-to-test: .venv/.ready
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[test]"
	touch $@

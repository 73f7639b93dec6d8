PYTHON ?= python3
BIN := .venv/bin
RESULTS ?= gpu-check.json

# pip compiles nothing, to keep the install short; modules are compiled when first used, and that has to be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test gpu-check gpu-kit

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
	$(PYTHON) -m benchmarks.gpu_check $(PARTS) --results $(RESULTS)

# For a machine without a network, as in: make gpu-kit KIT="--python 3.12 --has freeze.txt --cuda 130"
gpu-kit: .venv/.ready-to-test
	$(BIN)/python -m benchmarks.gpu_kit $(KIT)

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable .
	$(BIN)/snugpack --help > /dev/null
	touch $@

.venv/.ready-to-test: .venv/.ready
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[test]"
	touch $@

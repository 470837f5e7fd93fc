PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmarks gpu

demo: .venv/.installed
	$(BIN)/bandprobe demo

test: .venv/.testing
	$(BIN)/pytest -q -n 2

lint: .venv/.testing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: .venv/.testing
	$(BIN)/python benchmarks/gpu.py

benchmarks: .venv/.testing
	$(BIN)/pip install -q -e ".[benchmarks]"
	$(BIN)/pip install -q --no-deps adv-lib
	$(BIN)/python benchmarks/everything.py
	$(BIN)/python benchmarks/fixed_step.py
	$(BIN)/python benchmarks/grids.py
	$(BIN)/python benchmarks/autoattack.py
	$(BIN)/python benchmarks/attacker.py
	$(BIN)/python benchmarks/certify.py
	$(BIN)/python benchmarks/distances.py
	$(BIN)/python benchmarks/queries.py
	$(BIN)/python benchmarks/transfer_cifar.py

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e .
	touch $@

# torchattacks is a test oracle. Its own pins would downgrade the environment, hence --no-deps.
.venv/.testing: .venv/.installed
	$(BIN)/pip install -q -e ".[test,lint]" pyautoattack
	$(BIN)/pip install -q --no-deps torchattacks
	touch $@

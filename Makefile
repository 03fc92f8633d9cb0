PYTHON ?= python3
BIN := .venv/bin
EXTRAS := dev,plot,lightning,transformers,accelerate,tensorboard,flower

# Without cached bytecode, each of the tests' many processes would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint

setup: .venv/ready

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$(EXTRAS)]"
	$(BIN)/python -c "import thinwire.lab.train, thinwire.route.planner, sklearn.datasets"
	touch $@

demo: setup
	$(BIN)/thinwire demo

test: setup
	$(BIN)/pytest --quiet --numprocesses 4 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python benchmarks/results.py --check

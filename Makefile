PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --editable

# Without cached bytecode, each of the tests' many processes would compile PyTorch anew. Python
# caches what it imports, which is far quicker than having pip compile all that it installs.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint gpu

setup: .venv/ready

# A .venv that an older Python made is replaced.
.venv/python-3.15:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' || { \
		echo "thinwire needs Python 3.15, and $(PYTHON) is older or missing." >&2; \
		echo "Install it, and run: make PYTHON=python3.15 $(MAKECMDGOALS)" >&2; exit 1; }
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null \
		|| $(PYTHON) -m venv --clear .venv
	touch $@

# The demo does not wait for the frameworks that only the tests use.
.venv/ready-for-demo: pyproject.toml .venv/python-3.15
	$(INSTALL) ".[lab,plot]"
	touch $@

.venv/ready: pyproject.toml .venv/python-3.15
	$(INSTALL) ".[lab,plot,dev,lightning,transformers,accelerate,tensorboard,flower]"
	$(BIN)/python -c "import sklearn.datasets, thinwire.lab.train; thinwire.lab.train.warm_up()"
	touch .venv/ready-for-demo $@

demo: .venv/ready-for-demo
	$(BIN)/thinwire demo

test: setup
	$(BIN)/pytest --quiet --numprocesses 4 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python benchmarks/results.py --check

gpu: setup
	$(BIN)/pytest --quiet tests/weights -m gpu
	$(BIN)/python benchmarks/gpu.py

PYTHON ?= python3
VENV ?= .venv
# Extra requirements, such as PINS="jax==0.10.2".
PINS ?=
BIN = $(VENV)/bin

.PHONY: demo test lint docs wheel benchmark

demo: $(VENV)/has-examples
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -q

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-dev
	$(BIN)/mkdocs build --strict

# Installs the wheel with only its required dependencies, and runs the README's example elsewhere.
wheel: $(VENV)/has-dev
	rm -rf dist build/bare
	$(BIN)/python -m build --wheel
	$(BIN)/python -m venv build/bare
	build/bare/bin/python -m pip install -q dist/*.whl $(PINS)
	awk '/^```python/ {on = 1; next} on && /^```/ {exit} on' README.md > build/bare/first.py
	cd build/bare && bin/python -I first.py

benchmark: $(VENV)/has-peers
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]" $(PINS)
	touch $@

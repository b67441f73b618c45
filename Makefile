PYTHON ?= python3
VENV ?= .venv
# Extra requirements, such as PINS="jax==0.10.2".
PINS ?=
BIN = $(VENV)/bin
# The build of JAX for `gpu-check`.
ACCELERATOR_JAX ?= "jax[cuda13]"

.PHONY: demo test test-all lint docs wheel benchmark benchmark-tricks gpu-count gpu-check

demo: $(VENV)/has-examples
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -q -m "not slow"

test-all: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -q

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-dev
	printf '# All timings\n\n![Throughput against problem size](timings.png)\n\n' > docs/timings.md
	$(BIN)/python -m benchmarks --merge benchmarks/results.json --output docs/timings.json >> docs/timings.md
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

benchmark-tricks: $(VENV)/has-peers
	$(BIN)/python -m benchmarks.ablation $(ARGS)

# Needs no GPU, but 4 GB of CUDA libraries. The compiler of JAX 0.11.2 crashes with no device.
gpu-count:
	$(MAKE) -s .venv-gpu-count/has-peers VENV=.venv-gpu-count PYTHON=python3.13 PINS='"jax[cuda13]==0.12.2"'
	JAX_PLATFORMS=cpu .venv-gpu-count/bin/python -m benchmarks.gpu_count $(ARGS)

gpu-check: .venv-gpu-check/ready
	.venv-gpu-check/bin/python -m benchmarks.gpu_check $(ARGS)

.venv-gpu-check/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e ".[nuts]" $(ACCELERATOR_JAX) $(PINS)
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]" $(PINS)
	touch $@

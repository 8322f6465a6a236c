PYTHON ?= python3
TORCH ?= torch==2.13.0

.PHONY: demo test test-ray lint soak bench

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py $(if $(value DATA),--data "$$DATA")

test: lint
	.venv/bin/pytest

test-ray: .venv-ray/ready
	.venv-ray/bin/pytest -o addopts= tests/ray_cluster

soak: .venv/ready
	.venv/bin/python tests/chaos.py 1000

bench: .venv-bench/ready
	mkdir -p build
	.venv-bench/bin/python benchmarks/throughput.py --chart build/throughput.png
	.venv-bench/bin/python benchmarks/waits.py
	.venv-bench/bin/python benchmarks/scale.py
	.venv-bench/bin/python benchmarks/verdicts.py

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# $(call environment,FOLDER,PYTHON,EXTRA)
define environment
	$(2) -m venv $(1)
	$(1)/bin/pip install --quiet "$(TORCH)" --editable ".[$(3)]"
	touch $(1)/ready
endef

.venv/ready: pyproject.toml
	$(call environment,.venv,$(PYTHON),dev)

.venv-ray/ready: pyproject.toml
	$(call environment,.venv-ray,$(PYTHON),test-ray)

.venv-bench/ready: pyproject.toml
	$(call environment,.venv-bench,$(PYTHON),bench)

.venv-demo/ready: pyproject.toml
	$(call environment,.venv-demo,$(PYTHON),demo)

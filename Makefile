PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: install llama-cpp run test test-unit test-slow lint settings gpu-check gpu-wheels

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python scripts/install_torch.py constraints.txt
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

llama-cpp: install
	.venv/bin/snaketune install llama.cpp

run: install
	.venv/bin/snakemake --cores 1 --resources gpu=1

test: install
	.venv/bin/pytest -n 2 --dist worksteal

test-unit: install
	.venv/bin/pytest -q -m "unit and not slow"

test-slow: install
	.venv/bin/pytest -m slow -n 2 --dist worksteal

# Installs nothing: it takes .venv if there is one, and else the machine's own Python with whatever is in wheels/.
gpu-check:
	python3 benchmarks/gpu_check.py $(OPTIONS)

gpu-wheels: install
	.venv/bin/python benchmarks/gpu_wheels.py $(OPTIONS)

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-logo
	.venv/bin/mypy

# After upgrading TRL, transformers or PEFT, or changing the schema.
settings: install
	.venv/bin/python -c 'from snaketune.config import library_table, manual; library_table.write(); manual.write()'

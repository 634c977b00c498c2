PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: install run test test-slow lint settings

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python scripts/install_torch.py constraints.txt
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	.venv/bin/snakemake --cores 1 --resources gpu=1

test: install
	.venv/bin/pytest -n 2 --dist worksteal

test-slow: install
	.venv/bin/pytest -m slow

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# After upgrading TRL, transformers or PEFT, or changing the schema.
settings: install
	.venv/bin/python -c 'from snaketune.config import library_table, manual; library_table.write(); manual.write()'

PYTHON ?= python3
DATA ?= ../shared/data
ROWS ?=
BIN := .venv/bin

.PHONY: demo test lint bench bench-gpu test-gpu quality

demo: .venv/.installed
	$(BIN)/headway demo

test: .venv/.installed-dev
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-bench
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m benchmarks speed --data $(DATA) $(ROWS)

bench-gpu: .venv/.installed-dev
	$(BIN)/python -m benchmarks.gpu

test-gpu: .venv/.installed-dev
	$(BIN)/pytest -q -m gpu

quality: .venv/.installed-bench
	$(BIN)/python -m benchmarks quality --data $(DATA) $(ROWS)

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[all]"
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[all,dev]"
	touch $@

.venv/.installed-bench: .venv/.installed-dev
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[all,dev,bench]"
	touch $@

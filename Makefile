PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint ui cluster cluster-stop hadoop-answers bench

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(VENV)/installed
	$(BIN)/python -m tools.demo

test: $(VENV)/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(TESTS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ui: $(VENV)/installed
	$(BIN)/python -m tools.ui

cluster: $(VENV)/installed
	$(BIN)/python -m tools.cluster up

cluster-stop: $(VENV)/installed
	$(BIN)/python -m tools.cluster down

hadoop-answers: $(VENV)/installed
	$(BIN)/python -m tools.record_hadoop_answers

bench: $(VENV)/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks.speed $(BENCH)

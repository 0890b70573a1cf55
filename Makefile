PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(if $(MEASURE),$(BIN)/python -m tools.measure )$(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-all coverage lint ui cluster cluster-stop hadoop-answers bench

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(VENV)/installed
	$(BIN)/python -m tools.demo

test: $(VENV)/installed
	$(PYTEST) $(or $(TESTS),-m 'not (slow or servers or cluster or install)')

test-all: test
	$(PYTEST) -m '(slow or servers) and not (cluster or install)'

# The shim runs in the user's interpreter, or in one without site-packages, where coverage.py cannot follow.
coverage: $(VENV)/installed
	$(BIN)/coverage report $$(find airflow_amr -name '*.py' -not -path '*/shim/*')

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

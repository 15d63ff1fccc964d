# make demo [IMAGE=path]    filter a picture on the best device
# make test [ARGS=...]      run the tests
# make lint                 check style, types and the import rules
# make bench [ARGS=...]     time polykern beside the peers that this platform has
#
# Each first installs what it needs into .venv, which it makes with $(PYTHON): version 3.11 or later.

PYTHON ?= python3
BIN := .venv/bin

# A path is text: make does not expand it, and the shell gets it through the environment.
override IMAGE := $(value IMAGE)
export IMAGE
MAKEOVERRIDES :=

.PHONY: demo test lint bench
.NOTPARALLEL:

demo: .venv/has-demo
	@$(BIN)/python examples/demo.py $${IMAGE:+-- "$$IMAGE"}

test: .venv/has-test
	$(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: .venv/has-bench $(if $(shell command -v nvidia-smi),.venv/has-bench-cuda)
	$(BIN)/python -m benchmarks $(ARGS)

# The stem is one of the extras in pyproject.toml.
.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

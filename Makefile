PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed-$(EXTRAS)

.PHONY: demo test test-marked lint docs

$(INSTALLED): setup.py requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$(EXTRAS)]"
	touch $@

demo: export JAX_PLATFORMS ?= cpu
demo: $(INSTALLED)
	$(BIN)/easydel-like train examples/demo.yaml
	$(BIN)/easydel-like generate outputs/demo --prompt "What is the capital of Italy?"

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

# These two need the other extras, as in .ci/run.
test-marked: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile -m "reference or tpu_compiler or slow"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python -m easydel_like.config.reference > docs/configuration.md

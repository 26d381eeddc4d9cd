PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test
MARKED ?= reference or tpu_compiler or slow
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed-$(EXTRAS)
LOWEST := .venv-lowest
# They cover configs, the command line, tokenizers, data files, the hub, training, checkpoints and charts.
LOWEST_TESTS := config cli hub releases data/test_tokenizer.py data/test_chats.py data/test_files.py \
	reporting/test_console.py reporting/test_report.py

# pip installs without bytecode, to save time. Without this, each process would compile JAX anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-marked test-exhaustive test-lowest lint docs keys

$(INSTALLED): setup.py requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$(EXTRAS)]"
	touch $@

install: $(INSTALLED)

demo: export JAX_PLATFORMS ?= cpu
demo: $(INSTALLED)
	$(BIN)/easydel-like train examples/demo.yaml
	$(BIN)/easydel-like generate outputs/demo --prompt "What is the capital of Italy?"

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

$(LOWEST)/installed: setup.py requirements.txt
	$(PYTHON) -m venv $(LOWEST)
	sed 's/>=/==/' requirements.txt > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-compile --requirement $(LOWEST)/requirements.txt \
		--editable . pytest pytest-xdist hypothesis
	touch $@

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest -q -n 2 --dist loadfile -m "not (reference or tpu_compiler or exhaustive)" \
		$(addprefix python_test/,$(LOWEST_TESTS))

# These need the other extras, as in .ci/run.
test-marked: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile -m "($(MARKED)) and not exhaustive"

test-exhaustive: $(INSTALLED)
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m exhaustive

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# This needs the `docs` extra. A broken link or anchor fails it.
docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

keys: $(INSTALLED)
	$(BIN)/python scripts/key_reference.py

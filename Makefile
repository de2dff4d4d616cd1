PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test lint gpu

# Draws a few scenes, infers them, and leaves reports to open.
demo: $(VENV)/.installed
	$(BIN)/unrender sample shapes --count 12 --noise 0.3 --out out/demo/shapes-input --overwrite
	$(BIN)/unrender infer shapes out/demo/shapes-input --out out/demo/shapes --overwrite
	$(BIN)/unrender evaluate out/demo/shapes/scenes.json out/demo/shapes-input/scenes.json
	@echo "Open out/demo/shapes/report.html"

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Compares each path on a GPU with the CPU's answer, then times it there.
gpu: $(VENV)/.installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU')"
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python -m benchmarks.everything --device cuda

$(BIN)/python:
	$(PYTHON) -c "import sys; sys.exit(0 if sys.version_info >= (3, 11) else 'Python 3.11 or newer is needed: make PYTHON=python3.11')"
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[video,worlds,examples,gpu,dev]'
	touch $(VENV)/.installed $@
